/* Separable convolutions, BN and poolings for the CPU, on float32 maps in channels_last.
 *
 * kernels.py compiles and calls these. A vector holds LANES channels of one pixel. Each group of
 * LANES channels of an image is first copied into a zero-bordered frame, so that the inner loops
 * have no edge cases. Threads share out whole images: results do not depend on their number.
 * Where a pass has little arithmetic each thread takes the same images every time, from its cache.
 */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__) && !defined(NARROW)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define RUN 8 /* pixels whose sums stay in registers */
#define TILE (LANES == 16 ? 8 : 6) /* likewise at two sums a pixel: AVX has only 16 registers */
#define EACH(i, count) for (i64 i = 0; i < (count); i++)
#define INLINE static inline __attribute__((always_inline))
/* A batch's maps exceed a core's cache, so passes ask early for what they will read and write. */
#define FETCH __builtin_prefetch /* which is harmless beyond the end of a map */
#define AHEAD 512 /* floats */

typedef int64_t i64; /* a long has 32 bits on Windows */
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int mask __attribute__((vector_size(4 * LANES)));
typedef struct { i64 n, c, h, w, out_h, out_w, k, stride, dilation, threads; } Shape;

int lanes(void) { return LANES; }

INLINE vec load(const float *x) { return *(const vec *)x; }
INLINE vec rectify(vec v) { return (vec)((mask)v & ~(v < 0)); }
INLINE vec larger(vec a, vec b) { return (vec)(((mask)a & (a > b)) | ((mask)b & ~(a > b))); }
INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 border(Shape s) { return s.dilation * (s.k / 2); }
INLINE i64 pitch(Shape s) { return s.w + 2 * border(s) + RUN * s.stride; } /* runs overshoot */
INLINE i64 frame_size(Shape s) { return (s.h + 2 * border(s)) * pitch(s); }

/* The last group of channels overlaps the one before where LANES does not divide c. */
INLINE i64 groups(Shape s) { return (s.c + LANES - 1) / LANES; }
INLINE i64 group_start(Shape s, i64 g) { return least(g * LANES, s.c - LANES); }

/* Vectors, aligned to their size. The caller frees *memory. */
static vec *room(i64 count, void **memory) {
    *memory = malloc((count + 1) * sizeof(vec));
    if (!*memory) abort();
    return (vec *)(((size_t)*memory + sizeof(vec) - 1) / sizeof(vec) * sizeof(vec));
}

static vec *zeros(i64 count, void **memory) {
    return memset(room(count, memory), 0, count * sizeof(vec));
}

/* Room for one image's output, and for the tile that a product reads beyond its end. */
INLINE i64 map_size(Shape s) { return (s.out_h * s.out_w + TILE) * groups(s); }

/* ---- The depthwise convolution of one image ---- */

/* Copy an h x w map into the frame, `step` pixels apart. */
INLINE void fill(Shape s, vec *frame, const float *x, i64 h, i64 w, i64 step, int relu) {
    EACH(i, h) EACH(j, w) {
        vec v = load(x + (i * w + j) * s.c);
        frame[(border(s) + i * step) * pitch(s) + border(s) + j * step] = relu ? rectify(v) : v;
    }
}

/* A rectified image, in a frame for each group. */
static void fill_all(Shape s, vec *frames, const float *x) {
    EACH(g, groups(s)) fill(s, frames + g * frame_size(s), x + group_start(s, g), s.h, s.w, 1, 1);
}

INLINE void slide_as(Shape s, const vec *frame, i64 pitch, const float *taps, float *out,
                     i64 k, i64 stride, i64 dilation) {
    EACH(i, s.out_h) for (i64 j = 0; j < s.out_w; j += RUN) {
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
static void slide(Shape s, const vec *frame, i64 pitch, const float *taps, float *out) {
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
        i64 first = group_start(s, g);
        slide(s, frames + g * frame_size(framed), pitch(framed), taps + first, out + first);
    }
}

/* Each tap's gradient from one image: the sum over pixels of the input under it times `grad`. */
static void tap_gradients(Shape s, const vec *frame, const float *grad, float *out) {
    vec sums[s.k * s.k];
    EACH(t, s.k * s.k) sums[t] = (vec){0};
    EACH(i, s.out_h) for (i64 j = 0; j < s.out_w; j += RUN) {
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
INLINE void tile(i64 rows, i64 depth, i64 c, const float *x, i64 down, i64 across,
                 const float *matrix, const float *bias, float *out, i64 width) {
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
INLINE void product(i64 rows, i64 depth, i64 c, const float *x, i64 down, i64 across,
                    const float *matrix, const float *bias, float *out) {
    for (i64 p = 0; p < rows; p += TILE)
        for (i64 done = 0, width; done < c; done += width * LANES) {
            width = c - done > LANES && c >= 2 * LANES ? 2 : 1;
            i64 o = least(done, c - width * LANES);
            const float *from = x + p * down, *shift = bias ? bias + o : 0;
            float *to = out + p * c + o;
            if (width == 2) tile(rows - p, depth, c, from, down, across, matrix + o, shift, to, 2);
            else tile(rows - p, depth, c, from, down, across, matrix + o, shift, to, 1);
        }
}

/* A 1x1 convolution by a (c_in, c) matrix. */
static void multiply(i64 c_in, i64 c, i64 pixels, const float *x, const float *matrix,
                     const float *bias, float *out) {
    product(pixels, c_in, c, x, c_in, 1, matrix, bias, out);
}

/* ---- Separable convolutions: ReLU, depthwise and 1x1, an image at a time in the cache ---- */

/* With a bias the result replaces `out`, and without one it is added to it.
 * A step without an `out` hands its result to the next step, which reads that instead of x. */
typedef struct { i64 k, dilation; const float *taps, *matrix, *bias; float *out; } Step;

/* The shape's window is the widest of the steps'. */
void separables(const Shape *shape, const float *x, i64 count, const Step *steps) {
    Shape s = *shape, inner = s;
    inner.h = s.out_h, inner.w = s.out_w, inner.stride = 1;
    i64 pixels = s.out_h * s.out_w;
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
    i64 pixels = s.out_h * s.out_w, size = s.h * s.w * s.c;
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
                i64 first = group_start(s, g);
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
    i64 pixels = s.h * s.w;
#pragma omp parallel for num_threads(s.threads)
    EACH(n, s.n) EACH(g, groups(s)) {
        i64 first = group_start(s, g), start = n * pixels * s.c + first;
        vec one[4] = {0}, two[4] = {0}, from_a = load(a0 + first), from_b = load(b0 + first);
        for (i64 p = 0; p < pixels; p += 4)
#pragma GCC unroll 4
            EACH(q, 4) if (p + q < pixels) {
                i64 at = start + (p + q) * s.c;
                FETCH(a + at + AHEAD * s.c / LANES), FETCH(b + at + AHEAD * s.c / LANES);
                vec v = load(a + at) - from_a;
                one[q] += v, two[q] += v * (load(b + at) - from_b);
            }
        *(vec *)(parts + 2 * n * s.c + first) = one[0] + one[1] + one[2] + one[3];
        *(vec *)(parts + (2 * n + 1) * s.c + first) = two[0] + two[1] + two[2] + two[3];
    }
    EACH(i, 2 * s.c) totals[i] = 0;
    EACH(n, s.n) EACH(i, 2 * s.c) totals[i] += parts[2 * n * s.c + i];
    free(memory);
}

INLINE vec terms(const float *k, i64 c, const float *x, const float *other, i64 at) {
    vec sum = load(k) + load(k + c) * load(x + at);
    FETCH(x + at + AHEAD);
    if (other) FETCH(other + at + AHEAD), sum += load(k + 2 * c) * load(other + at);
    return sum;
}

/* out = k[0] + k[1] * x + k[2] * other, channel by channel. `other` may be `out`, or absent. */
static void combine(Shape s, const float *k, const float *x, const float *other, float *out) {
    i64 c = s.c, size = s.h * s.w * c, end = c - LANES;
#pragma omp parallel for num_threads(s.threads)
    EACH(n, s.n) for (i64 p = n * size; p < (n + 1) * size; p += c) {
        for (i64 i = 0; i < c; i += LANES) FETCH(out + p + i + AHEAD);
        vec last = terms(k + end, c, x, other, p + end); /* before its overlap is written */
        for (i64 i = 0; i < end; i += LANES)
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
    float k[3 * s.c], centre[s.c];
    /* The sums are about the first pixel, so that a large mean costs no digits. If that pixel is
     * over five standard deviations from the mean, they are taken again about the mean. */
    memcpy(centre, x, sizeof centre);
    sums(s, x, centre, x, centre, totals);
    int is_outlier = 0;
    EACH(i, s.c) is_outlier |= 26 * totals[i] * totals[i] > 25 * count * totals[s.c + i];
    if (is_outlier) {
        EACH(i, s.c) centre[i] += totals[i] / count;
        sums(s, x, centre, x, centre, totals);
    }
    EACH(i, s.c) {
        double off = totals[i] / count, mean = centre[i] + off;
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

/* ---- ReLU and a 1x1 convolution to c channels, a few pixels at a time in the cache ---- */

#define CHUNK 96 /* pixels; a multiple of TILE */

/* Rectify some pixels, and lay them `pitch` floats apart. */
INLINE void rectify_all(Shape s, const float *x, i64 count, i64 pitch, float *out) {
    EACH(p, count) EACH(g, groups(s)) {
        i64 first = group_start(s, g);
        FETCH(x + (p + CHUNK) * s.c + first);
        *(vec *)(out + p * pitch + first) = rectify(load(x + p * s.c + first));
    }
}

void pointwise(const Shape *shape, const float *x, i64 c, const float *matrix, const float *bias,
               float *out) {
    Shape s = *shape;
    i64 pixels = s.n * s.h * s.w;
#pragma omp parallel for num_threads(s.threads)
    for (i64 p = 0; p < pixels; p += TILE) {
        i64 count = least(TILE, pixels - p);
        float run[TILE * s.c];
        memset(run + count * s.c, 0, (TILE - count) * s.c * sizeof(float));
        rectify_all(s, x + p * s.c, count, s.c, run);
        for (i64 i = 0; i < TILE * c; i += LANES) FETCH(out + (p + CHUNK) * c + i);
        multiply(s.c, c, count, run, matrix, bias, out + p * c);
    }
}

/* weight is (c, c in). grad_weight is zeros of (parts, c, c in rounded up to whole vectors), and
 * the caller sums it over the parts, so that the result does not depend on the threads. */
void pointwise_backward(const Shape *shape, const float *x, i64 c, i64 parts, const float *weight,
                        const float *grad, float *grad_x, float *grad_weight) {
    Shape s = *shape;
    i64 pixels = s.n * s.h * s.w, wide = groups(s) * LANES;
#pragma omp parallel for num_threads(s.threads)
    EACH(part, parts) {
        void *memory[3];
        float *input = (float *)zeros(CHUNK * groups(s), memory);
        float *after = (float *)zeros((CHUNK + 1) * (c / LANES + 1), memory + 1);
        const float *zero = (float *)zeros(groups(s), memory + 2);
        for (i64 p = pixels * part / parts, end = pixels * (part + 1) / parts; p < end; p += CHUNK) {
            i64 count = least(CHUNK, end - p);
            rectify_all(s, x + p * s.c, count, wide, input);
            memcpy(after, grad + p * c, count * c * sizeof(float));
            product(c, count, wide, after, 1, c, input, 0, grad_weight + part * c * wide);
            multiply(c, s.c, count, after, weight, zero, grad_x + p * s.c);
            EACH(q, count) EACH(g, groups(s)) {
                vec *v = (vec *)(grad_x + (p + q) * s.c + group_start(s, g));
                FETCH((float *)v + CHUNK * s.c), FETCH(grad + (p + q + CHUNK) * c + g * LANES);
                *v = (vec)((mask)*v & (load(input + q * wide + group_start(s, g)) > 0));
            }
        }
        EACH(i, 3) free(memory[i]);
    }
}

/* ---- Poolings. LANES must divide the channels. ---- */

/* Along one axis, the share of pixel at + step in the average around pixel `at`, or the reverse. */
INLINE float share(i64 at, i64 step, i64 side, i64 reverse) {
    i64 centre = at + reverse * step;
    return at + step < 0 || at + step >= side ? 0 : 1.0f / (1 + (centre > 0) + (centre + 1 < side));
}

/* Add a state's 3x3 maximum, its 3x3 average and the state itself to each node that it feeds.
 * scales is (nodes, 3, c), in that order. In `reverse`, the average is its own gradient. */
void pools(const Shape *shape, const float *x, i64 nodes, i64 reverse, const float *scales,
           float **outs) {
    Shape s = *shape;
    i64 c = s.c / LANES, line = s.w * c;
#pragma omp parallel num_threads(s.threads)
    {
        void *memory; /* each column's maximum and sum over three rows, with a border of one */
        vec *most = zeros(2 * (line + 2 * c), &memory) + c, *sum = most + line + 2 * c;
        EACH(g, c) most[g - c] = most[line + g] = (vec){0} - INFINITY;
#pragma omp for nowait
        EACH(n, s.n) EACH(i, s.out_h) {
            i64 row = i * s.stride, above = row > 0, below = row + 1 < s.h;
            const vec *centre = (const vec *)x + (n * s.h + row) * line;
            float tall[3], wide[3];
            EACH(a, 3) tall[a] = share(row, a - 1, s.h, reverse);
            EACH(p, line) {
                vec up = centre[p - above * line], down = centre[p + below * line];
                FETCH(centre + p + 2 * line);
                most[p] = larger(centre[p], larger(up, down));
                sum[p] = up * tall[0] + centre[p] * tall[1] + down * tall[2];
            }
            EACH(j, s.out_w) {
                i64 column = j * s.stride, at = ((n * s.out_h + i) * s.out_w + j) * c;
                if (j < 3 || column + 2 >= s.w) EACH(b, 3) wide[b] = share(column, b - 1, s.w, reverse);
                EACH(g, c) {
                    i64 p = column * c + g;
                    vec top = larger(most[p], larger(most[p - c], most[p + c])), own = centre[p];
                    vec mean = sum[p - c] * wide[0] + sum[p] * wide[1] + sum[p + c] * wide[2];
                    EACH(t, nodes) {
                        const vec *k = (const vec *)scales + 3 * t * c + g;
                        FETCH((vec *)outs[t] + at + g + line);
                        ((vec *)outs[t])[at + g] += k[0] * top + k[c] * mean + k[2 * c] * own;
                    }
                }
            }
        }
        free(memory);
    }
}

#include "winograd.c"
