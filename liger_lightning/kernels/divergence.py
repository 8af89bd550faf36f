"""Each program takes two rows of logits, in passes for the normalisers, their divergence and its gradient.

With s and t the student's and the teacher's log-probabilities, p = exp(s) and q = exp(t), the value is a sum
of terms f(s, t). With a = df/ds, less any multiple of p, the logits' gradient is a - p sum(a).

    forward_kl  f = q (t - s)                            a = -q
    reverse_kl  f = p (s - t)                            a = f
    jsd         f = b q (t - m) + (1 - b) p (s - m)      a = (1 - b) p (s - m)    m = log(b q + (1 - b) p)
    tv          f = |p - q| / 2                          a = sign(p - q) p / 2
    entropy     f = -p s                                 a = f                    (there is no teacher)

Given a target, a second value is its cross-entropy, at temperature 1.
"""

import triton
import triton.language as tl
from torch import Tensor

from .cross_entropy import shaped
from .launch import launch, power_of_two, program_index

Shaping = tuple[float, float | None, float]  # The logit scale, the soft cap and the temperature.


@triton.jit
def _load(
    row_ptr: tl.tensor, column: tl.tensor, scale: tl.tensor, softcap: tl.tensor, CLASSES: tl.constexpr
) -> tl.tensor:
    z = shaped(tl.load(row_ptr + column, column < CLASSES, 0.0), scale, softcap)
    return tl.where(column < CLASSES, z, -float("inf"))


@triton.jit
def _accumulate(z: tl.tensor, top: tl.tensor, total: tl.tensor, cooling: tl.tensor) -> tl.tensor:
    """Adds one more block to a running log-sum-exp."""
    higher = tl.maximum(top, tl.max(z))
    return higher, total * tl.exp((top - higher) * cooling) + tl.sum(tl.exp((z - higher) * cooling))


@triton.jit
def _softmax(z: tl.tensor, top: tl.tensor, total: tl.tensor, cooling: tl.tensor) -> tl.tensor:
    """Returns log-probabilities and probabilities. Made from the first, the second would round worse."""
    below_top = (z - top) * cooling
    return below_top - tl.log(total), tl.exp(below_top) * tl.div_rn(1.0, total)


@triton.jit
def _expected(probability: tl.tensor, x: tl.tensor) -> tl.tensor:
    # A token of probability 0 adds nothing, even where its logarithm is minus infinity. NaN still shows.
    return probability * tl.where(probability == 0, 0.0, x)


@triton.jit
def _term_and_slope(
    s: tl.tensor, p: tl.tensor, t: tl.tensor, q: tl.tensor, beta: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    if KIND == "forward_kl":
        term = _expected(q, t - s)
        slope = -q
    elif KIND == "reverse_kl":
        term = _expected(p, s - t)
        slope = term
    elif KIND == "jsd":
        gap = t - s
        smaller = tl.exp(-tl.abs(gap))
        mixed = tl.log(tl.where(gap > 0, beta + (1 - beta) * smaller, 1 - beta + beta * smaller))
        slope = (1 - beta) * _expected(p, -tl.maximum(gap, 0.0) - mixed)
        term = beta * _expected(q, tl.minimum(gap, 0.0) - mixed) + slope
    elif KIND == "tv":
        term = 0.5 * tl.abs(p - q)
        slope = p * tl.where(p == q, 0.0, tl.where(p > q, 0.5, -0.5))
    else:
        term = -_expected(p, s)
        slope = term
    return term, slope


@triton.jit(do_not_specialize_on_alignment=["target_ptr", "values_ptr", "upstream_ptr"])
def divergence_kernel(
    logits_ptr: tl.tensor,
    teacher_ptr: tl.tensor,
    target_ptr: tl.tensor,
    values_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    logits_stride: tl.tensor,
    teacher_stride: tl.tensor,
    beta: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    cooling: tl.tensor,
    teacher_scale: tl.tensor,
    teacher_softcap: tl.tensor,
    teacher_cooling: tl.tensor,
    KIND: tl.constexpr,
    COOLS_TARGET: tl.constexpr,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = program_index(0)
    logits_ptr += row * logits_stride
    if teacher_ptr is not None:
        teacher_ptr += row * teacher_stride
    if target_ptr is not None:
        target = tl.load(target_ptr + row).to(tl.int32)
    lanes = tl.arange(0, BLOCK)

    # A finite start keeps a block of minus infinities from making NaN.
    top = tl.full((), -3e38, tl.float32)
    teacher_top = tl.full((), -3e38, tl.float32)
    total = tl.zeros((), tl.float32)
    teacher_total = tl.zeros((), tl.float32)
    target_total = tl.zeros((), tl.float32)
    for start in range(0, CLASSES, BLOCK):
        z = _load(logits_ptr, start + lanes, scale, softcap, CLASSES)
        if COOLS_TARGET:
            _, target_total = _accumulate(z, top, target_total, 1.0)
        top, total = _accumulate(z, top, total, cooling)
        if teacher_ptr is not None:
            y = _load(teacher_ptr, start + lanes, teacher_scale, teacher_softcap, CLASSES)
            teacher_top, teacher_total = _accumulate(y, teacher_top, teacher_total, teacher_cooling)
    if not COOLS_TARGET:
        target_total = total

    terms = tl.zeros((BLOCK,), tl.float32)
    slopes = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, CLASSES, BLOCK):
        s, p = _softmax(_load(logits_ptr, start + lanes, scale, softcap, CLASSES), top, total, cooling)
        t, q = s, p
        if teacher_ptr is not None:
            y = _load(teacher_ptr, start + lanes, teacher_scale, teacher_softcap, CLASSES)
            t, q = _softmax(y, teacher_top, teacher_total, teacher_cooling)
        term, slope = _term_and_slope(s, p, t, q, beta, KIND)
        terms += term
        slopes += slope
    cross_entropy = tl.zeros((), tl.float32)
    if target_ptr is not None:
        # Callers refuse a target outside the classes; the mask rules out a stray read as well.
        raw = tl.load(logits_ptr + target, (target >= 0) & (target < CLASSES), 0.0)
        cross_entropy = top - shaped(raw, scale, softcap) + tl.log(target_total)
    tl.store(values_ptr + 2 * row, tl.sum(terms))
    tl.store(values_ptr + 2 * row + 1, cross_entropy)

    if upstream_ptr is not None:
        slope_sum = tl.sum(slopes)
        upstream = tl.load(upstream_ptr + 2 * row) * cooling
        target_upstream = tl.load(upstream_ptr + 2 * row + 1)
        # The gradient overwrites the logits, and every warp must have read the target's first.
        tl.debug_barrier()
        for start in range(0, CLASSES, BLOCK):
            column = start + lanes
            z = _load(logits_ptr, column, scale, softcap, CLASSES)
            s, p = _softmax(z, top, total, cooling)
            t, q = s, p
            if teacher_ptr is not None:
                y = _load(teacher_ptr, column, teacher_scale, teacher_softcap, CLASSES)
                t, q = _softmax(y, teacher_top, teacher_total, teacher_cooling)
            term, slope = _term_and_slope(s, p, t, q, beta, KIND)
            grad = (slope - p * slope_sum) * upstream
            if target_ptr is not None:
                hit = (column == target).to(tl.float32)
                grad += (tl.exp(z - top) / target_total - hit) * target_upstream
            if softcap is not None:
                z = tl.where(column < CLASSES, z, 0.0)
                grad *= (softcap - z) * (softcap + z) / (softcap * softcap)
            if scale is not None:
                grad *= scale
            tl.store(logits_ptr + column, grad, column < CLASSES)


def _arguments(shaping: Shaping) -> tuple[float | None, float | None, float]:
    scale, softcap, temperature = shaping
    return None if scale == 1 else float(scale), None if softcap is None else float(softcap), 1 / temperature


def run(
    logits: Tensor,
    teacher: Tensor | None,
    target: Tensor | None,
    values: Tensor,
    upstream: Tensor | None,
    *,
    kind: str,
    beta: float,
    shaping: Shaping,
    teacher_shaping: Shaping,
) -> None:
    """Fills `values`, (rows, 2) in fp32. Given their gradient `upstream`, it replaces `logits` by theirs."""
    rows, classes = logits.shape
    block = min(power_of_two(classes), 4096)
    launch(
        divergence_kernel,
        (rows,),
        *(logits, teacher, target, values, None if upstream is None else upstream.contiguous()),
        *(logits.stride(0), 0 if teacher is None else teacher.stride(0), float(beta)),
        *_arguments(shaping),
        *_arguments(teacher_shaping),
        KIND=kind,
        COOLS_TARGET=target is not None and shaping[2] != 1,
        CLASSES=classes,
        BLOCK=block,
        num_warps=max(1, block // 256),
    )
