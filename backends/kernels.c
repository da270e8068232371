/* Separable convolutions, BN and poolings for the CPU, on float32 maps in channels_last.
 *
 * kernels.py compiles and calls these. A vector holds LANES channels of one pixel. Each group of
 * LANES channels of an image is first copied into a zero-bordered frame, so that the inner loops
 * have no edge cases. Threads share out whole images: results do not depend on their number.
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define RUN 8 /* pixels whose sums stay in registers */
#define TILE (LANES == 16 ? 8 : 6) /* likewise at two sums a pixel: AVX has only 16 registers */
#define EACH(i, count) for (long i = 0; i < (count); i++)
#define INLINE static inline __attribute__((always_inline))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int mask __attribute__((vector_size(4 * LANES)));
typedef struct { long n, c, h, w, out_h, out_w, k, stride, dilation, threads; } Shape;

int lanes(void) { return LANES; }

INLINE vec load(const float *x) { return *(const vec *)x; }
INLINE vec rectify(vec v) { return (vec)((mask)v & ~(v < 0)); }
INLINE vec larger(vec a, vec b) { return (vec)(((mask)a & (a > b)) | ((mask)b & ~(a > b))); }
INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long border(Shape s) { return s.dilation * (s.k / 2); }
INLINE long pitch(Shape s) { return s.w + 2 * border(s) + RUN * s.stride; } /* runs overshoot */
INLINE long frame_size(Shape s) { return (s.h + 2 * border(s)) * pitch(s); }

/* The last group of channels overlaps the one before where LANES does not divide c. */
INLINE long groups(Shape s) { return (s.c + LANES - 1) / LANES; }
INLINE long group_start(Shape s, long g) { return least(g * LANES, s.c - LANES); }

/* Zeroed vectors, aligned to their size. The caller frees *memory. */
static vec *zeros(long count, void **memory) {
    *memory = calloc(count + 1, sizeof(vec));
    if (!*memory) abort();
    return (vec *)(((size_t)*memory + sizeof(vec) - 1) / sizeof(vec) * sizeof(vec));
}

/* Room for one image's output, and for the tile that a product reads beyond its end. */
INLINE long map_size(Shape s) { return (s.out_h * s.out_w + TILE) * groups(s); }

/* ---- The depthwise convolution of one image ---- */

/* Copy an h x w map into the frame, `step` pixels apart. */
INLINE void fill(Shape s, vec *frame, const float *x, long h, long w, long step, int relu) {
    EACH(i, h) EACH(j, w) {
        vec v = load(x + (i * w + j) * s.c);
        frame[(border(s) + i * step) * pitch(s) + border(s) + j * step] = relu ? rectify(v) : v;
    }
}

/* A rectified image, in a frame for each group. */
static void fill_all(Shape s, vec *frames, const float *x) {
    EACH(g, groups(s)) fill(s, frames + g * frame_size(s), x + group_start(s, g), s.h, s.w, 1, 1);
}

INLINE void slide_as(Shape s, const vec *frame, long pitch, const float *taps, float *out,
                     long k, long stride, long dilation) {
    EACH(i, s.out_h) for (long j = 0; j < s.out_w; j += RUN) {
        vec sum[RUN] = {0};
        EACH(a, k) {
            const vec *row = frame + (i * stride + a * dilation) * pitch + j * stride;
#pragma GCC unroll 5
            EACH(b, k) {
                vec tap = *(const vec *)(taps + (a * k + b) * s.c);
#pragma GCC unroll 8
                EACH(p, RUN) sum[p] += tap * row[p * stride + b * dilation];
            }
        }
#pragma GCC unroll 8
        EACH(p, RUN) if (j + p < s.out_w) *(vec *)(out + (i * s.out_w + j + p) * s.c) = sum[p];
    }
}

/* Slide the (k, k, c) taps over a frame. With constant sizes the compiler shares the loads. */
static void slide(Shape s, const vec *frame, long pitch, const float *taps, float *out) {
#define CASE(K, STRIDE, DILATION) \
    if (s.k == K && s.stride == STRIDE && s.dilation == DILATION) \
        slide_as(s, frame, pitch, taps, out, K, STRIDE, DILATION); \
    else
    CASE(3, 1, 1) CASE(5, 1, 1) CASE(3, 1, 2) CASE(5, 1, 2)
    CASE(3, 2, 1) CASE(5, 2, 1) CASE(3, 2, 2) CASE(5, 2, 2)
    slide_as(s, frame, pitch, taps, out, s.k, s.stride, s.dilation);
}

/* Convolve the frames that were filled for `framed`, whose border may be wider than s needs. */
static void convolve(Shape s, Shape framed, const vec *frames, const float *taps, float *out) {
    frames += (border(framed) - border(s)) * (pitch(framed) + 1);
    EACH(g, groups(s)) {
        long first = group_start(s, g);
        slide(s, frames + g * frame_size(framed), pitch(framed), taps + first, out + first);
    }
}

/* Each tap's gradient from one image: the sum over pixels of the input under it times `grad`. */
static void tap_gradients(Shape s, const vec *frame, const float *grad, float *out) {
    vec sums[s.k * s.k];
    EACH(t, s.k * s.k) sums[t] = (vec){0};
    EACH(i, s.out_h) for (long j = 0; j < s.out_w; j += RUN) {
        vec run[RUN] = {0};
#pragma GCC unroll 8
        EACH(p, RUN) if (j + p < s.out_w) run[p] = *(const vec *)(grad + (i * s.out_w + j + p) * s.c);
        EACH(a, s.k) EACH(b, s.k) {
            const vec *x = frame + (i * s.stride + a * s.dilation) * pitch(s) + j * s.stride;
            vec sum[2] = {sums[a * s.k + b]};
#pragma GCC unroll 8
            EACH(p, RUN) sum[p % 2] += run[p] * x[p * s.stride + b * s.dilation];
            sums[a * s.k + b] = sum[0] + sum[1];
        }
    }
    EACH(t, s.k * s.k) *(vec *)(out + t * s.c) = sums[t];
}

/* ---- Matrix products ---- */

/* For TILE rows and `width` vectors of columns: out = (bias or out) + x @ matrix.
 * x's rows lie `down` floats apart, and its `depth` columns `across`. */
INLINE void tile(long rows, long depth, long c, const float *x, long down, long across,
                 const float *matrix, const float *bias, float *out, long width) {
    vec sum[TILE][2] = {0};
    EACH(i, depth) {
        const vec *row = (const vec *)(matrix + i * c);
#pragma GCC unroll 8
        EACH(p, TILE) {
            sum[p][0] += row[0] * x[p * down + i * across];
            if (width == 2) sum[p][1] += row[1] * x[p * down + i * across];
        }
    }
#pragma GCC unroll 8
    EACH(p, TILE) if (p < rows) {
        vec *target = (vec *)(out + p * c);
        const vec *start = bias ? (const vec *)bias : target;
        target[0] = start[0] + sum[p][0];
        if (width == 2) target[1] = start[1] + sum[p][1];
    }
}

/* The same for all rows and c columns. x must be readable up to a whole TILE of rows.
 * Without a bias LANES must divide c, or overlapping columns would be added twice. */
INLINE void product(long rows, long depth, long c, const float *x, long down, long across,
                    const float *matrix, const float *bias, float *out) {
    for (long p = 0; p < rows; p += TILE)
        for (long done = 0, width; done < c; done += width * LANES) {
            width = c - done > LANES && c >= 2 * LANES ? 2 : 1;
            long o = least(done, c - width * LANES);
            const float *from = x + p * down, *shift = bias ? bias + o : 0;
            float *to = out + p * c + o;
            if (width == 2) tile(rows - p, depth, c, from, down, across, matrix + o, shift, to, 2);
            else tile(rows - p, depth, c, from, down, across, matrix + o, shift, to, 1);
        }
}

/* A 1x1 convolution by a (c_in, c) matrix. */
static void multiply(long c_in, long c, long pixels, const float *x, const float *matrix,
                     const float *bias, float *out) {
    product(pixels, c_in, c, x, c_in, 1, matrix, bias, out);
}

/* ---- Separable convolutions: ReLU, depthwise and 1x1, an image at a time in the cache ---- */

/* With a bias the result replaces `out`, and without one it is added to it.
 * A step without an `out` hands its result to the next step, which reads that instead of x. */
typedef struct { long k, dilation; const float *taps, *matrix, *bias; float *out; } Step;

/* The shape's window is the widest of the steps'. */
void separables(const Shape *shape, const float *x, long count, const Step *steps) {
    Shape s = *shape, inner = s;
    inner.h = s.out_h, inner.w = s.out_w, inner.stride = 1;
    long pixels = s.out_h * s.out_w;
#pragma omp parallel num_threads(s.threads)
    {
        void *memory[4];
        vec *frames = zeros(groups(s) * frame_size(s), memory);
        vec *handed = zeros(count > 1 ? groups(s) * frame_size(inner) : 0, memory + 1);
        float *middle = (float *)zeros(map_size(s), memory + 2);
        float *half = (float *)zeros(count > 1 ? map_size(s) : 0, memory + 3);
#pragma omp for schedule(dynamic) nowait
        EACH(n, s.n) {
            fill_all(s, frames, x + n * s.h * s.w * s.c);
            EACH(i, count) {
                Step step = steps[i];
                int second = i > 0 && !steps[i - 1].out;
                Shape framed = second ? inner : s, own = framed;
                own.k = step.k, own.dilation = step.dilation;
                convolve(own, framed, second ? handed : frames, step.taps, middle);
                float *out = step.out ? step.out + n * pixels * s.c : half;
                multiply(s.c, s.c, pixels, middle, step.matrix, step.bias, out);
                if (!step.out) fill_all(inner, handed, half);
            }
        }
        EACH(i, 4) free(memory[i]);
    }
}

/* The gradients of one step, whose depthwise result is computed again rather than kept.
 * weight and grad_weight are (c out, c in). The caller sums the last two over the images. */
void separable_backward(const Shape *shape, const float *x, const float *taps,
                        const float *flipped, const float *weight, const float *grad,
                        float *grad_x, float *grad_taps, float *grad_weight) {
    Shape s = *shape, back = s;
    back.stride = 1, back.out_h = s.h, back.out_w = s.w;
    long pixels = s.out_h * s.out_w, size = s.h * s.w * s.c;
#pragma omp parallel num_threads(s.threads)
    {
        void *memory[5];
        vec *frames = zeros(groups(s) * frame_size(s), memory);
        vec *spread = zeros(frame_size(s), memory + 1);
        float *middle = (float *)zeros(map_size(s), memory + 2);
        float *after = (float *)zeros(map_size(s), memory + 3);
        const float *zero = (float *)zeros(groups(s), memory + 4);
#pragma omp for schedule(dynamic) nowait
        EACH(n, s.n) {
            fill_all(s, frames, x + n * size);
            convolve(s, s, frames, taps, middle);
            memcpy(after, grad + n * pixels * s.c, pixels * s.c * sizeof(float));
            product(s.c, pixels, s.c, after, 1, s.c, middle, zero, grad_weight + n * s.c * s.c);
            multiply(s.c, s.c, pixels, after, weight, zero, middle); /* now its gradient */
            EACH(g, groups(s)) {
                long first = group_start(s, g);
                const vec *frame = frames + g * frame_size(s);
                float *out = grad_x + n * size + first;
                tap_gradients(s, frame, middle + first, grad_taps + n * s.k * s.k * s.c + first);
                /* That gradient, spread out by the stride, under the flipped taps; then ReLU's. */
                fill(s, spread, middle + first, s.out_h, s.out_w, s.stride, 0);
                slide(back, spread, pitch(s), flipped + first, out);
                EACH(i, s.h) EACH(j, s.w) {
                    vec *v = (vec *)(out + (i * s.w + j) * s.c);
                    *v = (vec)((mask)*v & (frame[(border(s) + i) * pitch(s) + border(s) + j] > 0));
                }
            }
        }
        EACH(i, 5) free(memory[i]);
    }
}

/* ---- BN with the batch's statistics ---- */

/* For each channel, the sums of a - a0 and of (a - a0)(b - b0): totals is (2, c). */
static void sums(Shape s, const float *a, const float *a0, const float *b, const float *b0,
                 double *totals) {
    void *memory;
    float *parts = (float *)zeros(s.n * 2 * groups(s), &memory);
    long pixels = s.h * s.w;
#pragma omp parallel for num_threads(s.threads) schedule(dynamic)
    EACH(n, s.n) EACH(g, groups(s)) {
        long first = group_start(s, g), start = n * pixels * s.c + first;
        vec one[4] = {0}, two[4] = {0}, from_a = load(a0 + first), from_b = load(b0 + first);
        for (long p = 0; p < pixels; p += 4)
#pragma GCC unroll 4
            EACH(q, 4) if (p + q < pixels) {
                vec v = load(a + start + (p + q) * s.c) - from_a;
                one[q] += v, two[q] += v * (load(b + start + (p + q) * s.c) - from_b);
            }
        *(vec *)(parts + 2 * n * s.c + first) = one[0] + one[1] + one[2] + one[3];
        *(vec *)(parts + (2 * n + 1) * s.c + first) = two[0] + two[1] + two[2] + two[3];
    }
    EACH(i, 2 * s.c) totals[i] = 0;
    EACH(n, s.n) EACH(i, 2 * s.c) totals[i] += parts[2 * n * s.c + i];
    free(memory);
}

INLINE vec terms(const float *k, long c, const float *x, const float *other, long at) {
    vec sum = load(k) + load(k + c) * load(x + at);
    if (other) sum += load(k + 2 * c) * load(other + at);
    return sum;
}

/* out = k[0] + k[1] * x + k[2] * other, channel by channel. `other` may be `out`, or absent. */
static void combine(Shape s, const float *k, const float *x, const float *other, float *out) {
    long c = s.c, size = s.h * s.w * c, end = c - LANES;
#pragma omp parallel for num_threads(s.threads) schedule(dynamic)
    EACH(n, s.n) for (long p = n * size; p < (n + 1) * size; p += c) {
        vec last = terms(k + end, c, x, other, p + end); /* before its overlap is written */
        for (long i = 0; i < end; i += LANES)
            *(vec *)(out + p + i) = terms(k + i, c, x, other, p + i);
        *(vec *)(out + p + end) = last;
    }
}

/* out = scale * BN(x) + shift + other; the last two may be absent.
 * moments is (2, c), and receives the mean and the inverse deviation. */
void normalise(const Shape *shape, const float *x, const float *scale, const float *shift,
               const float *other, double momentum, double eps, float *running_mean,
               float *running_var, float *moments, float *out) {
    Shape s = *shape;
    double totals[2 * s.c], count = s.n * s.h * s.w;
    float k[3 * s.c];
    sums(s, x, x, x, x, totals); /* about the first pixel, so that a large mean costs no digits */
    EACH(i, s.c) {
        double off = totals[i] / count, mean = x[i] + off;
        double variance = fabs(totals[s.c + i] / count - off * off);
        running_mean[i] = (1 - momentum) * running_mean[i] + momentum * mean;
        running_var[i] = (1 - momentum) * running_var[i] + momentum * variance / (1 - 1 / count);
        moments[i] = mean, moments[s.c + i] = 1 / sqrt(variance + eps);
        k[s.c + i] = scale[i] * moments[s.c + i], k[2 * s.c + i] = 1;
        k[i] = (shift ? shift[i] : 0) - mean * k[s.c + i];
    }
    combine(s, k, x, other, out);
}

void normalise_backward(const Shape *shape, const float *x, const float *scale,
                        const float *moments, const float *grad, float *grad_x,
                        float *grad_scale, float *grad_shift) {
    Shape s = *shape;
    double totals[2 * s.c], count = s.n * s.h * s.w;
    float k[3 * s.c];
    EACH(i, s.c) k[i] = 0;
    sums(s, grad, k, x, moments, totals);
    EACH(i, s.c) {
        double inverse = moments[s.c + i], gain = scale[i] * inverse;
        grad_shift[i] = totals[i], grad_scale[i] = totals[s.c + i] * inverse;
        k[s.c + i] = -gain * inverse * grad_scale[i] / count, k[2 * s.c + i] = gain;
        k[i] = -gain * totals[i] / count - (double)moments[i] * k[s.c + i];
    }
    combine(s, k, x, grad, grad_x);
}

/* ---- For scoring only. LANES must divide the channels. ---- */

/* ReLU, a 1x1 convolution to c channels and a bias. */
void pointwise(const Shape *shape, const float *x, long c, const float *matrix, const float *bias,
               float *out) {
    Shape s = *shape;
    long pixels = s.n * s.h * s.w;
#pragma omp parallel for num_threads(s.threads)
    for (long p = 0; p < pixels; p += TILE) {
        long count = pixels - p < TILE ? pixels - p : TILE;
        vec run[TILE * s.c / LANES];
        EACH(i, TILE * s.c / LANES)
            run[i] = i < count * s.c / LANES ? rectify(((const vec *)(x + p * s.c))[i]) : (vec){0};
        multiply(s.c, c, count, (const float *)run, matrix, bias, out + p * c);
    }
}

/* Add a state's 3x3 maximum, its 3x3 average and the state itself to each node that it feeds.
 * scales is (nodes, 3, c), in that order. */
void pools(const Shape *shape, const float *x, long nodes, const float *scales, float **outs) {
    Shape s = *shape;
    long c = s.c / LANES, line = s.w * c;
#pragma omp parallel num_threads(s.threads)
    {
        void *memory; /* each column's maximum and sum over three rows, with a border of one */
        vec *most = zeros(2 * (line + 2 * c), &memory) + c, *sum = most + line + 2 * c;
        EACH(g, c) most[g - c] = most[line + g] = (vec){0} - INFINITY;
#pragma omp for schedule(dynamic) nowait
        EACH(n, s.n) EACH(i, s.out_h) {
            long row = i * s.stride, above = row > 0, below = row + 1 < s.h;
            const vec *centre = (const vec *)x + (n * s.h + row) * line;
            EACH(p, line) {
                vec up = centre[p - above * line], down = centre[p + below * line];
                most[p] = larger(centre[p], larger(up, down));
                sum[p] = centre[p] + up * (float)above + down * (float)below;
            }
            EACH(j, s.out_w) {
                long column = j * s.stride, at = ((n * s.out_h + i) * s.out_w + j) * c;
                float share = 1.0f / ((1 + above + below) * (1 + (j > 0) + (column + 1 < s.w)));
                EACH(g, c) {
                    long p = column * c + g;
                    vec top = larger(most[p], larger(most[p - c], most[p + c])), own = centre[p];
                    vec mean = (sum[p - c] + sum[p] + sum[p + c]) * share;
                    EACH(t, nodes) {
                        const vec *k = (const vec *)scales + 3 * t * c + g;
                        ((vec *)outs[t])[at + g] += k[0] * top + k[c] * mean + k[2 * c] * own;
                    }
                }
            }
        }
        free(memory);
    }
}
