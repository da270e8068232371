/* The dense 3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray 2016). kernels.c includes it.
 *
 * A tile of 4x4 outputs is AT [(G w G') * (BT x BT')] AT', where x is the 6x6 inputs around it. The
 * 36 products replace 144, and over the channels each of them is a matrix product. The gradients
 * take the same steps backwards, with the transposed matrices. LANES must divide both widths.
 * The processor does not foresee the jumps between a tile's rows, so each fetches the tile below.
 */
#define UNROLLED(i, count) _Pragma("GCC unroll 6") EACH(i, count)
#define BLOCK (2 * TILE) /* tiles that are transformed together, and stay in the cache */

static const float BT[6][6] = {{4, 0, -5, 0, 1, 0},  {0, -4, -4, 1, 1, 0}, {0, 4, -4, -1, 1, 0},
                               {0, -2, -1, 2, 1, 0}, {0, 2, -1, -2, 1, 0}, {0, 4, 0, -5, 0, 1}};
static const float AT[4][6] = {{1, 1, 1, 1, 1, 0}, {0, 1, -1, 2, -2, 0},
                               {0, 1, 1, 4, 4, 0}, {0, 1, -1, 8, -8, 1}};
static const float G[6][6] = {{1 / 4.f, 0, 0},
                              {-1 / 6.f, -1 / 6.f, -1 / 6.f}, {-1 / 6.f, 1 / 6.f, -1 / 6.f},
                              {1 / 24.f, 1 / 12.f, 1 / 6.f},  {1 / 24.f, -1 / 12.f, 1 / 6.f},
                              {0, 0, 1}};

/* out = m in, for a column of vectors. The compiler drops the terms of m's zeros. */
INLINE void apply(const float m[][6], int transposed, i64 from, i64 to, const vec *in, i64 in_step,
                  vec *out, i64 out_step) {
    vec column[6];
    UNROLLED(j, from) column[j] = in[j * in_step];
    UNROLLED(i, to) {
        vec sum = -(vec){0};
        UNROLLED(j, from) {
            float factor = transposed ? m[j][i] : m[i][j];
            if (factor != 0) sum += factor * column[j];
        }
        out[i * out_step] = sum;
    }
}

/* out = m in m', from a square of `from` x `from` vectors to one of `to` x `to`. */
INLINE void transform(const float m[][6], int transposed, i64 from, i64 to, const vec *in,
                      i64 in_step, vec *out, i64 out_step) {
    vec half[6][6];
    UNROLLED(j, from)
        apply(m, transposed, from, to, in + j * in_step, from * in_step, half[0] + j, 6);
    UNROLLED(i, to) apply(m, transposed, from, to, half[i], 1, out + i * to * out_step, out_step);
}

/* ReLU, the convolution to k channels, and a 2x2 max pooling if the stride is 2. */
typedef struct { Shape s; i64 k; } Layer;
typedef struct { i64 image, top, left; } Tile;

INLINE i64 tiles_an_image(Shape s) { return ((s.h + 3) / 4) * ((s.w + 3) / 4); }
INLINE Tile tile_at(Shape s, i64 t) {
    i64 across = (s.w + 3) / 4, within = t % tiles_an_image(s);
    return (Tile){t / tiles_an_image(s), within / across * 4, within % across * 4};
}
/* Of the pixel (i, j) of a tile: whether it is in the map, and its first vector in x and in out. */
INLINE int inside(Layer l, Tile at, i64 i, i64 j) {
    return (uint64_t)(at.top + i) < (uint64_t)l.s.h && (uint64_t)(at.left + j) < (uint64_t)l.s.w;
}
INLINE i64 input_at(Layer l, Tile at, i64 i, i64 j) {
    return ((at.image * l.s.h + at.top + i) * l.s.w + at.left + j) * (l.s.c / LANES);
}
INLINE i64 output_at(Layer l, Tile at, int pooled, i64 i, i64 j) {
    i64 row = at.image * l.s.out_h + ((at.top + i) >> pooled);
    return (row * l.s.out_w + ((at.left + j) >> pooled)) * (l.k / LANES);
}
INLINE vec choose(mask m, vec a, vec b) { return (vec)(((mask)a & m) | ((mask)b & ~m)); }

/* Vectors from one of 36 matrices to the next. At a power of two they would share cache sets. */
INLINE i64 plane(i64 rows, i64 columns) { return rows * columns / LANES + 2 * TILE; }
INLINE float *matrix(vec *all, i64 p, i64 rows, i64 columns) {
    return (float *)(all + p * plane(rows, columns));
}

/* By all threads together. */
static void transform_weights(i64 size, const vec *weights, vec *u) {
#pragma omp for
    EACH(i, size / LANES) transform(G, 0, 3, 6, weights + i, size / LANES, u + i, plane(size, 1));
}

static void read_inputs(Layer l, Tile at, const vec *x, vec *v) {
    EACH(g, l.s.c / LANES) {
        vec patch[36];
        EACH(i, 6) UNROLLED(j, 6) {
            vec value = {0};
            if (inside(l, at, i - 1, j - 1)) value = x[input_at(l, at, i - 1, j - 1) + g];
            if (i > 1 && j > 1) FETCH(x + input_at(l, at, i + 3, j - 2) + g);
            patch[6 * i + j] = rectify(value);
        }
        transform(BT, 0, 6, 6, patch, 1, v + g, plane(BLOCK, l.s.c));
    }
}

/* `which` receives the place, 0 to 3, of each pooled maximum. Without it, `add` keeps `out`. */
static void write_outputs(Layer l, Tile at, const vec *m, i64 add, vec *out, vec *which) {
    EACH(g, l.k / LANES) {
        vec y[16];
        transform(AT, 0, 6, 4, m + g, plane(BLOCK, l.k), y, 1);
        if (!which) EACH(i, 4) UNROLLED(j, 4) if (inside(l, at, i, j)) {
            vec *to = out + output_at(l, at, 0, i, j) + g;
            FETCH(out + output_at(l, at, 0, i + 4, j) + g);
            if (add) y[4 * i + j] += *to;
            *to = y[4 * i + j];
        }
        if (which) EACH(i, 2) UNROLLED(j, 2) if (inside(l, at, 2 * i, 2 * j)) {
            vec best = y[8 * i + 2 * j], place = {0};
            UNROLLED(p, 4) if (p && inside(l, at, 2 * i + p / 2, 2 * j + p % 2)) {
                vec other = y[4 * (2 * i + p / 2) + 2 * j + p % 2];
                place = choose(other > best, (vec){0} + (float)p, place);
                best = larger(other, best);
            }
            i64 to = output_at(l, at, 1, 2 * i, 2 * j) + g, below = 2 * l.s.out_w * (l.k / LANES);
            FETCH(out + to + below), FETCH(which + to + below);
            out[to] = best, which[to] = place;
        }
    }
}

static void read_gradients(Layer l, Tile at, const vec *grad, const vec *which, vec *m) {
    EACH(g, l.k / LANES) {
        vec y[16], zero = {0};
        EACH(i, 4) UNROLLED(j, 4) {
            i64 from = output_at(l, at, which != 0, i, j) + g;
            i64 below = output_at(l, at, which != 0, i + 4, j) + g;
            FETCH(grad + below);
            if (which) FETCH(which + below);
            float place = i % 2 * 2 + j % 2;
            if (!inside(l, at, i, j)) y[4 * i + j] = zero;
            else if (which) y[4 * i + j] = choose(which[from] == place, grad[from], zero);
            else y[4 * i + j] = grad[from];
        }
        transform(AT, 1, 4, 6, y, 1, m + g, plane(BLOCK, l.k));
    }
}

/* Neighbouring tiles share inputs, so each adds to grad_x. A row's first tile clears ahead. */
static void add_gradients(Layer l, Tile at, const vec *v, const vec *x, vec *grad_x) {
    i64 first = at.top > 0, rows = least(5, l.s.h - at.top) - first;
    if (!at.left)
        memset(grad_x + input_at(l, at, first, 0), 0, rows * l.s.w * l.s.c * sizeof(float));
    EACH(g, l.s.c / LANES) {
        vec patch[36], zero = {0};
        transform(BT, 1, 6, 6, v + g, plane(BLOCK, l.s.c), patch, 1);
        EACH(i, 6) UNROLLED(j, 6) if (inside(l, at, i - 1, j - 1)) {
            i64 to = input_at(l, at, i - 1, j - 1) + g;
            if (i > 1 && j > 0 && j < 5) FETCH(grad_x + input_at(l, at, i + 3, j - 1) + g);
            grad_x[to] += choose(x[to] > 0, patch[6 * i + j], zero);
        }
    }
}

/* weights is (3, 3, c, k). */
void dense(const Shape *shape, const vec *x, i64 k, i64 add, const vec *weights, vec *out,
           vec *which) {
    Layer l = {*shape, k};
    i64 c = l.s.c, threads = l.s.threads, tiles = l.s.n * tiles_an_image(l.s);
    i64 blocks = ((tiles - 1) / BLOCK / threads + 1) * threads; /* as many for each thread */
    void *shared[2];
    vec *u = room(36 * plane(c, k), shared);
    const float *zero = (float *)zeros(k / LANES, shared + 1);
#pragma omp parallel num_threads(threads)
    {
        void *memory[2];
        vec *v = zeros(36 * plane(BLOCK, c), memory), *m = room(36 * plane(BLOCK, k), memory + 1);
        transform_weights(c * k, weights, u);
#pragma omp for nowait
        EACH(block, blocks) {
            i64 first = tiles * block / blocks, count = tiles * (block + 1) / blocks - first;
            EACH(t, count) read_inputs(l, tile_at(l.s, first + t), x, v + t * c / LANES);
            EACH(p, 36) multiply(c, k, count, matrix(v, p, BLOCK, c), matrix(u, p, c, k), zero,
                                 matrix(m, p, BLOCK, k));
            EACH(t, count)
                write_outputs(l, tile_at(l.s, first + t), m + t * k / LANES, add, out, which);
        }
        EACH(i, 2) free(memory[i]);
    }
    EACH(i, 2) free(shared[i]);
}

/* weights is (3, 3, k, c), and grad_x may be absent. The caller sums grad_weights, (threads, 3, 3,
 * c, k). As with torch's convolution, the rounding of that sum depends on the number of threads. */
void dense_backward(const Shape *shape, const vec *x, i64 k, const vec *weights,
                    const vec *grad, const vec *which, vec *grad_x, vec *grad_weights) {
    Layer l = {*shape, k};
    i64 c = l.s.c, threads = l.s.threads, size = c * k / LANES;
    void *shared[2];
    vec *u = room(36 * plane(k, c), shared);
    const float *zero = (float *)zeros(c / LANES, shared + 1);
#pragma omp parallel num_threads(threads)
    {
        if (grad_x) transform_weights(c * k, weights, u);
#pragma omp for nowait
        EACH(part, threads) {
            void *memory[3];
            vec *v = zeros(36 * plane(BLOCK, c), memory), *sum = grad_weights + 9 * size * part;
            vec *m = room(36 * plane(BLOCK, k), memory + 1);
            vec *grad_u = zeros(36 * plane(c, k), memory + 2);
            i64 start = l.s.n * part / threads * tiles_an_image(l.s);
            i64 end = l.s.n * (part + 1) / threads * tiles_an_image(l.s);
            for (i64 first = start; first < end; first += BLOCK) {
                i64 count = least(BLOCK, end - first);
                EACH(t, count) {
                    read_inputs(l, tile_at(l.s, first + t), x, v + t * c / LANES);
                    read_gradients(l, tile_at(l.s, first + t), grad, which, m + t * k / LANES);
                }
                EACH(p, 36) {
                    float *inputs = matrix(v, p, BLOCK, c), *grads = matrix(m, p, BLOCK, k);
                    product(c, count, k, inputs, 1, c, grads, 0, matrix(grad_u, p, c, k));
                    if (grad_x) multiply(k, c, count, grads, matrix(u, p, k, c), zero, inputs);
                }
                if (grad_x) EACH(t, count)
                    add_gradients(l, tile_at(l.s, first + t), v + t * c / LANES, x, grad_x);
            }
            EACH(i, size) transform(G, 1, 6, 3, grad_u + i, plane(c, k), sum + i, size);
            EACH(i, 3) free(memory[i]);
        }
    }
    EACH(i, 2) free(shared[i]);
}
