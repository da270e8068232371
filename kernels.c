/* Depthwise convolutions and poolings for the CPU, on float32 maps laid out (image, row, column, channel).
 *
 * kernels.py compiles and calls these. A vector holds LANES channels of one pixel. Each group of
 * LANES channels of an image is first copied into a zero-bordered frame, so that the inner loops
 * have no edge cases. Threads share out whole images: results do not depend on their number.
 */
#include <stdlib.h>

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

INLINE vec rectify(vec v) { return (vec)((mask)v & ~(v < 0)); }
INLINE long border(Shape s) { return s.dilation * (s.k / 2); }
INLINE long pitch(Shape s) { return s.w + 2 * border(s) + RUN * s.stride; } /* runs overshoot */

/* The last group of channels overlaps the one before where LANES does not divide c. */
INLINE long groups(Shape s) { return (s.c + LANES - 1) / LANES; }
INLINE long group_start(Shape s, long g) { return g + 1 < groups(s) ? g * LANES : s.c - LANES; }

/* A zeroed frame, aligned to the vector size. The caller frees *memory. */
static vec *new_frame(Shape s, void **memory) {
    *memory = calloc((s.h + 2 * border(s)) * pitch(s) + 1, sizeof(vec));
    if (!*memory) abort();
    return (vec *)(((size_t)*memory + sizeof(vec) - 1) / sizeof(vec) * sizeof(vec));
}

/* Copy an h x w map into the frame, `step` pixels apart. */
INLINE void fill(Shape s, vec *frame, const float *x, long h, long w, long step, int relu) {
    EACH(i, h) EACH(j, w) {
        vec v = *(const vec *)(x + (i * w + j) * s.c);
        frame[(border(s) + i * step) * pitch(s) + border(s) + j * step] = relu ? rectify(v) : v;
    }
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
    slide_as(s, frame, pitch, taps, out, s.k, s.stride, s.dilation);
}

static void convolve(Shape s, vec *frame, const float *x, const float *taps, float *out, int relu) {
    EACH(g, groups(s)) {
        long first = group_start(s, g);
        fill(s, frame, x + first, s.h, s.w, 1, relu);
        slide(s, frame, pitch(s), taps + first, out + first);
    }
}

void depthwise(const Shape *shape, const float *x, const float *taps, float *out) {
    Shape s = *shape;
#pragma omp parallel num_threads(s.threads)
    {
        void *memory;
        vec *frame = new_frame(s, &memory);
#pragma omp for
        EACH(n, s.n)
            convolve(s, frame, x + n * s.h * s.w * s.c, taps, out + n * s.out_h * s.out_w * s.c, 0);
        free(memory);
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

/* The input's gradient is `grad`, spread out by the stride, under the flipped taps.
 * grad_taps is (n, k, k, c): the caller sums over the images. */
void depthwise_backward(const Shape *shape, const float *x, const float *flipped,
                        const float *grad, float *grad_x, float *grad_taps) {
    Shape s = *shape, back = s;
    back.stride = 1, back.out_h = s.h, back.out_w = s.w;
#pragma omp parallel num_threads(s.threads)
    {
        void *memory[2];
        vec *frame = new_frame(s, memory), *spread = new_frame(s, memory + 1);
#pragma omp for
        EACH(n, s.n) EACH(g, groups(s)) {
            long first = group_start(s, g);
            long input = n * s.h * s.w * s.c + first, output = n * s.out_h * s.out_w * s.c + first;
            fill(s, spread, grad + output, s.out_h, s.out_w, s.stride, 0);
            slide(back, spread, pitch(s), flipped + first, grad_x + input);
            fill(s, frame, x + input, s.h, s.w, 1, 0);
            tap_gradients(s, frame, grad + output, grad_taps + n * s.k * s.k * s.c + first);
        }
        free(memory[0]), free(memory[1]);
    }
}

/* For TILE pixels and `width` vectors of channels: out = (bias or out) + x @ matrix. */
INLINE void multiply_as(long c_in, long c, long pixels, const float *x, const float *matrix,
                        const float *bias, float *out, long width) {
    vec sum[TILE][2] = {0};
    EACH(i, c_in) {
        const vec *row = (const vec *)(matrix + i * c);
#pragma GCC unroll 8
        EACH(p, TILE) {
            sum[p][0] += row[0] * x[p * c_in + i];
            if (width == 2) sum[p][1] += row[1] * x[p * c_in + i];
        }
    }
#pragma GCC unroll 8
    EACH(p, TILE) if (p < pixels) {
        vec *target = (vec *)(out + p * c);
        const vec *start = bias ? (const vec *)bias : target;
        target[0] = start[0] + sum[p][0];
        if (width == 2) target[1] = start[1] + sum[p][1];
    }
}

/* The same for all pixels and c channels. x must be readable up to a whole TILE of pixels. */
static void multiply(long c_in, long c, long pixels, const float *x, const float *matrix,
                     const float *bias, float *out) {
    int wide = c % (2 * LANES) == 0;
    for (long p = 0; p < pixels; p += TILE)
        for (long o = 0; o < c; o += wide ? 2 * LANES : LANES) {
            const float *from = x + p * c_in, *shift = bias ? bias + o : 0;
            if (wide) multiply_as(c_in, c, pixels - p, from, matrix + o, shift, out + p * c + o, 2);
            else multiply_as(c_in, c, pixels - p, from, matrix + o, shift, out + p * c + o, 1);
        }
}

/* For scoring: ReLU, a 1x1 convolution to c channels and a bias. LANES must divide s.c and c. */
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

/* For scoring: ReLU, depthwise and 1x1 convolution, an image at a time while it is in the cache.
 * With a bias the result replaces `out`; without one it is added to it. LANES must divide c. */
void separable(const Shape *shape, const float *x, const float *taps, const float *matrix,
               const float *bias, float *out) {
    Shape s = *shape;
    long pixels = s.out_h * s.out_w;
#pragma omp parallel num_threads(s.threads)
    {
        void *memory;
        vec *frame = new_frame(s, &memory);
        float *middle = calloc((pixels + TILE) * s.c, sizeof(float));
        if (!middle) abort();
#pragma omp for
        EACH(n, s.n) {
            convolve(s, frame, x + n * s.h * s.w * s.c, taps, middle, 1);
            multiply(s.c, s.c, pixels, middle, matrix, bias, out + n * pixels * s.c);
        }
        free(memory), free(middle);
    }
}

/* For scoring: add a state's 3x3 maximum, its 3x3 average and the state itself to each node that
 * it feeds. scales is (nodes, 3, c), in that order. LANES must divide c. */
void pools(const Shape *shape, const float *x, long nodes, const float *scales, float **outs) {
    Shape s = *shape;
    long c = s.c / LANES;
#pragma omp parallel for num_threads(s.threads)
    EACH(n, s.n) EACH(i, s.out_h) EACH(j, s.out_w) EACH(g, c) {
        long row = i * s.stride, column = j * s.stride, count = 0;
        const vec *centre = (const vec *)x + ((n * s.h + row) * s.w + column) * c + g;
        vec most = *centre, sum = {0};
        for (long a = -(row > 0); a <= (row + 1 < s.h); a++)
            for (long b = -(column > 0); b <= (column + 1 < s.w); b++, count++) {
                vec v = centre[(a * s.w + b) * c];
                mask more = v > most;
                most = (vec)(((mask)v & more) | ((mask)most & ~more)), sum += v;
            }
        sum *= 1.0f / count;
        EACH(t, nodes) {
            const vec *scale = (const vec *)scales + 3 * t * c + g;
            vec *out = (vec *)outs[t] + ((n * s.out_h + i) * s.out_w + j) * c + g;
            *out += scale[0] * most + scale[c] * sum + scale[2 * c] * *centre;
        }
    }
}
