"""The Triton kernels of fused.py: each node of a cell is made by one kernel, in half precision.

Maps are (pixels, C), image by image and row by row. The capitals are known when compiling:

    H, W    the sides of a cell's nodes          HS, WS  those of the state that is read
    S       the stride at which it is read       CELL    2 in a reduction cell, else 1
    C       the channels, a power of two         K       how many of them a product takes at once
    P       the pixels that a program makes

Triton reads a kernel's annotations, so only those arguments have one.
"""

import triton
import triton.language as tl

# fmt: off


@triton.jit
def _larger(a, b):
    """Triton's maximum drops a NaN by default, which would hide an overflow."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _inside(y, x, H: tl.constexpr, W: tl.constexpr):
    return (y >= 0) & (y < H) & (x >= 0) & (x < W)


@triton.jit
def _column(wide, narrow, at, y, x, taps, HS: tl.constexpr, WS: tl.constexpr, C: tl.constexpr,
            ROW: tl.constexpr, REACH: tl.constexpr, STEP: tl.constexpr, PAIR: tl.constexpr):
    """One column of taps, for the pixels ROW rows below `at`. The compiler shares rows' loads."""
    for i in tl.static_range(-REACH, REACH + 1):
        v = tl.load(at + (ROW + i * STEP) * WS * C, _inside(y + (ROW + i * STEP), x, HS, WS), 0.0)
        if PAIR:
            v = _larger(v, tl.zeros_like(v))
            if i * i <= 1:
                narrow += v * tl.load(taps + (25 + 5 * i) * C)
        wide += v * tl.load(taps + 5 * i * C)
    return wide, narrow


@triton.jit
def _stacked(a, b, c, d):
    joined = tl.permute(tl.join(tl.join(a, c), tl.join(b, d)), (2, 3, 0, 1))
    return tl.reshape(joined, (4 * a.shape[0], a.shape[1]))


@triton.jit
def _depthwise(source, tops, taps, H: tl.constexpr, W: tl.constexpr, HS: tl.constexpr,
               WS: tl.constexpr, S: tl.constexpr, C: tl.constexpr, K: tl.constexpr,
               REACH: tl.constexpr, STEP: tl.constexpr, PAIR: tl.constexpr):
    """K channels of a depthwise convolution, at `tops` and the three rows below.

    With PAIR: of the rectified map, and also the 3x3 one whose taps come next, from the same loads.
    """
    at, y, x = _place(source, tops, H, W, HS, WS, S, C, K)
    z = tl.zeros(at.shape, tl.float16)
    w0, w1, w2, w3, n0, n1, n2, n3 = z, z, z, z, z, z, z, z
    # A real loop: unrolled, Triton sends every load through shared memory for the dot that follows.
    for j in range(-REACH, REACH + 1):
        to, u, t = at + j * STEP * C, x + j * STEP, taps + (12 + j) * C + tl.arange(0, K)[None, :]
        w0, n0 = _column(w0, n0, to, y, u, t, HS, WS, C, 0, REACH, STEP, PAIR)
        w1, n1 = _column(w1, n1, to, y, u, t, HS, WS, C, S, REACH, STEP, PAIR)
        w2, n2 = _column(w2, n2, to, y, u, t, HS, WS, C, 2 * S, REACH, STEP, PAIR)
        w3, n3 = _column(w3, n3, to, y, u, t, HS, WS, C, 3 * S, REACH, STEP, PAIR)
    return _stacked(w0, w1, w2, w3), _stacked(n0, n1, n2, n3)


@triton.jit
def _matrix(matrices, index, k, C: tl.constexpr, K: tl.constexpr):
    """K rows, from row k, of one of some CxC matrices."""
    rows = index * C + k + tl.arange(0, K)[:, None]
    return tl.load(matrices + rows * C + tl.arange(0, C)[None, :])


@triton.jit
def _tile(pixels, H: tl.constexpr, W: tl.constexpr, P: tl.constexpr):
    """This program's P pixels, in columns of four: the top of each; all, row by row; and which of
    those exist, since an image's last columns can reach below it.
    """
    TALL: tl.constexpr = (H + 3) // 4 * 4
    if TALL != H:
        pixels = pixels // H * TALL
    n = tl.arange(0, P)[:, None]
    tops = tl.minimum(tl.program_id(0) * (P // 4) + tl.arange(0, P // 4)[:, None], pixels // 4 - 1)
    each = tl.minimum(tl.program_id(0) * (P // 4) + n % (P // 4), pixels // 4 - 1)
    tops, p = tops + tops // W * 3 * W, each + each // W * 3 * W + n // (P // 4) * W
    real = tl.full((P, 1), 1, tl.int1)
    if TALL != H:
        real = p // W % TALL < H
        tops -= tops // (TALL * W) * ((TALL - H) * W)
        p = tl.where(real, p - p // (TALL * W) * ((TALL - H) * W), 0)
    return tops, p, real


@triton.jit
def _place(source, p, H: tl.constexpr, W: tl.constexpr, HS: tl.constexpr, WS: tl.constexpr,
           S: tl.constexpr, C: tl.constexpr, K: tl.constexpr):
    """Where output pixels lie in the state that is read: pointers (pixels, K), rows and columns."""
    y, x = p // W % H * S, p % W
    row = (p - x) * S * S
    if HS * WS != H * W * S * S:  # an odd side was halved
        row = (p // (H * W) * HS + y) * WS
    return source + (row + x * S) * C + tl.arange(0, K)[None, :], y, x * S


@triton.jit
def _state(states, n, pixels, C: tl.constexpr, S: tl.constexpr, CELL: tl.constexpr):
    """`states` has room for the two inputs, CELL times as wide as the nodes, and then the nodes."""
    return states + (n * S * S if S == CELL else n + 2 * (CELL * CELL - 1)) * pixels * C


@triton.jit(do_not_specialize=["first_edge", "first_source"])
def halves(states, out, taps, matrices, shifts, first_edge, first_source, pixels,
           H: tl.constexpr, W: tl.constexpr, HS: tl.constexpr, WS: tl.constexpr, S: tl.constexpr,
           CELL: tl.constexpr, C: tl.constexpr, K: tl.constexpr, P: tl.constexpr):
    """The first half of both separable convolutions of an edge, rectified."""
    tops, p, real = _tile(pixels, H, W, P)
    source, c = first_source + tl.program_id(1), tl.arange(0, C)[None, :]
    edge, to = first_edge + source, out + (2 * source * pixels + p) * C + c
    state = _state(states, source, pixels, C, S, CELL)
    wide, narrow = tl.zeros((P, C), tl.float32), tl.zeros((P, C), tl.float32)
    for k in range(0, C, K):
        a, b = _depthwise(state + k, tops, taps + edge * 150 * C + k,
                          H, W, HS, WS, S, C, K, 2, 1, True)
        wide = tl.dot(a, _matrix(matrices, 8 * edge, k, C, K), wide)
        narrow = tl.dot(b, _matrix(matrices, 8 * edge + 1, k, C, K), narrow)
    wide += tl.load(shifts + 2 * edge * C + c)
    narrow += tl.load(shifts + (2 * edge + 1) * C + c)
    tl.store(to, _larger(wide, 0.0).to(tl.float16), real)
    tl.store(to + pixels * C, _larger(narrow, 0.0).to(tl.float16), real)


@triton.jit
def _edge(total, state, half, tops, p, taps, matrices, scales, pixels,
          H: tl.constexpr, W: tl.constexpr, HS: tl.constexpr, WS: tl.constexpr, S: tl.constexpr,
          C: tl.constexpr, K: tl.constexpr):
    """Add all of an edge's operations to `total`."""
    for k in range(0, C, K):
        wide, narrow = _depthwise(state + k, tops, taps + 50 * C + k,
                                  H, W, HS, WS, S, C, K, 2, 2, True)
        total = tl.dot(wide, _matrix(matrices, 2, k, C, K), total)
        total = tl.dot(narrow, _matrix(matrices, 3, k, C, K), total)
        wide, _ = _depthwise(half + k, tops, taps + 100 * C + k, H, W, H, W, 1, C, K, 2, 1, False)
        total = tl.dot(wide, _matrix(matrices, 4, k, C, K), total)
        narrow, _ = _depthwise(half + pixels * C + k, tops, taps + 125 * C + k,
                               H, W, H, W, 1, C, K, 1, 1, False)
        total = tl.dot(narrow, _matrix(matrices, 5, k, C, K), total)

    at, y, x = _place(state, p, H, W, HS, WS, S, C, C)
    centre = tl.load(at)
    largest, summed, count = centre, tl.zeros(at.shape, tl.float16), tl.zeros(y.shape, tl.float32)
    for i in range(-1, 2):
        for j in tl.static_range(-1, 2):
            inside = _inside(y + i, x + j, HS, WS)
            v = tl.load(at + (i * WS + j) * C, inside, 0.0)
            largest = _larger(largest, v + tl.where(inside, 0.0, -6e4).to(tl.float16))
            summed += v
            count += inside.to(tl.float32)
    mixed = largest * tl.load(scales) + summed * (1 / count).to(tl.float16) * tl.load(scales + C)
    if S == 1:
        mixed += centre * tl.load(scales + 2 * C)
    else:
        for k in range(0, C, K):
            to, row, column = _place(state + k, p, H, W, HS, WS, S, C, K)
            even = tl.load(to)
            odd = tl.load(to + (WS + 1) * C, _inside(row + 1, column + 1, HS, WS), 0.0)
            zero = tl.zeros_like(even)
            total = tl.dot(_larger(even, zero), _matrix(matrices, 6, k, C, K), total)
            total = tl.dot(_larger(odd, zero), _matrix(matrices, 7, k, C, K), total)
    return total + mixed


@triton.jit(do_not_specialize=["first_edge", "target"])
def node(states, halved, joined, taps, matrices, scales, bias, first_edge, target, pixels, floor,
         H: tl.constexpr, W: tl.constexpr, HS: tl.constexpr, WS: tl.constexpr, CELL: tl.constexpr,
         NODES: tl.constexpr, C: tl.constexpr, K: tl.constexpr, P: tl.constexpr):
    """A node: into `states` for the later ones, and into the cell's output, at least `floor`."""
    tops, p, real = _tile(pixels, H, W, P)
    total, c = tl.zeros((P, C), tl.float32), tl.arange(0, C)[None, :]
    for S in tl.static_range(CELL, 0, -1):
        for source in range(0 if S == CELL else 2, target if S == 1 else 2):
            edge = first_edge + source
            total = _edge(
                total, _state(states, source, pixels, C, S, CELL), halved + 2 * source * pixels * C,
                tops, p, taps + edge * 150 * C, matrices + edge * 8 * C * C,
                scales + edge * 3 * C + c, pixels,
                H, W, H if S == 1 else HS, W if S == 1 else WS, S, C, K)
    total += tl.load(bias + (target - 2) * C + c)
    tl.store(_state(states, target, pixels, C, 1, CELL) + p * C + c, total.to(tl.float16), real)
    floored = (_larger(total, floor) + 0 * total).to(tl.float16)  # so that -inf gives NaN
    tl.store(joined + (NODES * p + target - 2) * C + c, floored, real)


@triton.jit(do_not_specialize=["first_edge", "target"])
def node_201(first, nodes, kernels, scales, bias, first_edge, target, pixels,
             H: tl.constexpr, W: tl.constexpr, C: tl.constexpr, K: tl.constexpr, P: tl.constexpr):
    p = tl.minimum(tl.program_id(0) * P + tl.arange(0, P), pixels - 1)[:, None]
    y, x, c = p // W % H, p % W, tl.arange(0, C)[None, :]
    total, zero = tl.zeros((P, C), tl.float32), tl.zeros((P, C), tl.float16)
    plain = total + tl.load(bias + (target - 1) * C + c)
    for source in range(target):
        edge, summed, count = first_edge + source, zero, tl.zeros((P, 1), tl.float32)
        start = (first if source == 0 else nodes + (source - 1) * pixels * C) + p * C
        at = start + c
        for i in tl.static_range(-1, 2):
            for j in tl.static_range(-1, 2):
                inside, tap = _inside(y + i, x + j, H, W), 9 * edge + 3 * i + j + 4
                v = tl.load(at + (i * W + j) * C, inside, 0.0)
                if K == C:
                    total = tl.dot(_larger(v, zero), _matrix(kernels, tap, 0, C, K), total)
                else:
                    for k in range(0, C, K):
                        some = start + (i * W + j) * C + k + tl.arange(0, K)[None, :]
                        u = tl.load(some, inside, 0.0)
                        u = _larger(u, tl.zeros_like(u))
                        total = tl.dot(u, _matrix(kernels, tap, k, C, K), total)
                summed += v
                count += inside.to(tl.float32)
        plain += tl.load(at) * tl.load(scales + 2 * edge * C + c)
        plain += summed * (tl.load(scales + (2 * edge + 1) * C + c) / count)
    tl.store(nodes + ((target - 1) * pixels + p) * C + c, (total + plain).to(tl.float16))
