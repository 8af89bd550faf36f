"""`token_logprobs` and `divergence`, against float64 on full logits."""

import math
import random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from liger_lightning import losses
from liger_lightning.losses import Head
from liger_lightning.ops import _chunked_head
from tests.accuracy import BACKENDS, DEVICE, DTYPES, HALF_DTYPES
from tests.losses import papers
from tests.ops.compare import check, randn
from tests.peaks import full_logits

CLASSES = 83
KINDS = ["forward_kl", "reverse_kl", "jsd", "tv"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(_chunked_head, "CHUNK_ROWS", 4)


def targets(*shape, classes=CLASSES):
    target = torch.randint(classes, shape, device=DEVICE)
    target.view(-1)[1::4] = -100
    return target


def linear(width, dtype=torch.float32, rows=(2, 6), classes=CLASSES):
    return randn(*rows, width, dtype=dtype), randn(classes, width, dtype=dtype, scale=2 * width**-0.5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("entropy", [False, True])
def test_token_logprobs(entropy, dtype, backend, launches):
    target = targets(2, 6)

    def ours(hidden, weight, bias):
        head = Head(weight, bias, 1.5, 4.0)
        return losses.token_logprobs(hidden, head, target, return_entropy=entropy, backend=backend)

    def plain(hidden, weight, bias):
        every = papers.logits_of(hidden, weight, bias, 1.5, 4.0).log_softmax(-1) * (target != -100)[..., None]
        picked = every.gather(2, target.clamp_min(0)[..., None])[..., 0]
        return (picked, -(every.exp() * every).sum(-1)) if entropy else picked

    check(ours, plain, *linear(24, dtype), randn(CLASSES, dtype=dtype))
    assert (("divergence_kernel" if entropy else "cross_entropy_kernel") in launches) == (backend == "triton")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("entropy", [False, True])
def test_the_kept_chunk_saves_a_product_and_serves_one_backward_pass(entropy, backend):
    hidden, weight = (x.requires_grad_() for x in linear(16, rows=(4,)))
    target = torch.arange(4, device=DEVICE)
    with FlopCounterMode(display=False) as flops:
        result = losses.token_logprobs(hidden, weight, target, return_entropy=entropy, backend=backend)
        loss = (sum(result) if entropy else result).square().sum()
        first = torch.autograd.grad(loss, (hidden, weight), retain_graph=True)
    assert flops.get_total_flops() == 3 * 2 * 4 * 16 * CLASSES
    torch.testing.assert_close(torch.autograd.grad(loss, (hidden, weight)), first, rtol=0, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_divergence(kind, dtype, backend, launches):
    mask, teacher = targets(2, 6) != -100, (*linear(40, dtype), randn(CLASSES, dtype=dtype))
    beta = {"beta": 0.3} if kind == "jsd" else {}

    def ours(hidden, weight):
        heads = Head(weight, None, 0.7, 3.0), Head(*teacher[1:], 1.3, 5.0)
        settings = {"mask": mask, "temperature": 1.5, "backend": backend, **beta}
        return [
            losses.divergence(hidden, heads[0], teacher[0], heads[1], kind, reduction=reduction, **settings)
            for reduction in ("none", "mean")
        ]

    def plain(hidden, weight):
        theirs = papers.logits_of(*(x.to(hidden.dtype) for x in teacher), 1.3, 5.0)
        rows = papers.divergence(papers.logits_of(hidden, weight, None, 0.7, 3.0), theirs, kind, 1.5, **beta)
        return rows * mask, rows[mask].mean()

    check(ours, plain, *linear(24, dtype))
    assert ("divergence_kernel" in launches) == (backend == "triton")


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_divergence_under_autocast_with_a_vocabulary_of_several_blocks(dtype):
    teacher = linear(8, rows=(5,), classes=9001)

    def plain(hidden, weight):
        theirs = papers.logits_of(*(x.to(hidden.dtype) for x in teacher))
        return 1024 * papers.divergence(papers.logits_of(hidden, weight), theirs, "jsd").sum()

    def ours(hidden, weight):
        return 1024 * losses.divergence(hidden, weight, *teacher, "jsd", reduction="sum", backend="triton")

    check(ours, plain, *linear(16, rows=(5,), classes=9001), autocast=dtype)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("low", [-200.0, -math.inf])
@pytest.mark.parametrize("kind", KINDS)
def test_a_token_that_both_rule_out_changes_nothing(kind, low, backend):
    (hidden, weight), (teacher_hidden, teacher_weight) = linear(8, rows=(40,)), linear(12, rows=(40,))
    bias = torch.zeros(CLASSES, device=DEVICE).index_fill_(0, torch.tensor([0, 1], device=DEVICE), low)

    def ours(hidden, weight):
        heads = Head(weight, bias), Head(teacher_weight, bias)
        return losses.divergence(hidden, heads[0], teacher_hidden, heads[1], kind, backend=backend)

    def plain(hidden, weight):
        theirs = papers.logits_of(teacher_hidden.to(hidden), teacher_weight[2:].to(hidden))
        return papers.divergence(papers.logits_of(hidden, weight[2:]), theirs, kind).mean()

    check(ours, plain, hidden, weight)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_in_the_teacher_is_not_hidden(kind, backend):
    teacher_hidden, teacher_weight = linear(12)
    teacher_weight[5, 0] = math.nan
    assert losses.divergence(*linear(8), teacher_hidden, teacher_weight, kind, backend=backend).isnan()


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_shape_and_mask_equal_the_same_logits_given_whole(backend):
    draw = random.Random(0)
    for _ in range(12):
        rows = draw.choice([(0,), (1,), (7,), (3, 2), (2, 1, 3)])
        classes, kind, share = draw.choice([1, 2, 17, 64]), draw.choice(KINDS), draw.choice([0, 0.5, 1])
        (hidden, weight), teacher = (
            linear(5, rows=rows, classes=classes),
            linear(3, rows=rows, classes=classes),
        )
        mask, results = torch.rand(rows, device=DEVICE) < share, []
        leaves = hidden.requires_grad_(), weight.requires_grad_()
        whole = hidden @ weight.T, Head(None), teacher[0] @ teacher[1].T, Head(None)
        for inputs in ((*leaves, *teacher), whole):
            loss = losses.divergence(*inputs, kind, mask=mask, backend=backend)
            results.append((loss, *torch.autograd.grad(loss, leaves)))
        torch.testing.assert_close(*results)
        assert mask.any() or not any(x.any() for x in results[0])


def test_neither_holds_full_logits_and_the_teacher_gets_no_gradient():
    student, teacher = ([x.requires_grad_() for x in linear(width)] for width in (8, 12))
    with full_logits(CLASSES, 5) as seen:
        loss = losses.divergence(*student, *teacher) + losses.token_logprobs(*student, targets(2, 6)).sum()
        loss.backward()
    assert not seen and all(x.grad is None for x in teacher) and all(x.grad.any() for x in student)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"kind": "kl"}, "forward_kl"),
        ({"temperature": 0}, "temperature=0"),
        ({"beta": 0.5}, "takes no beta"),
        ({"kind": "jsd", "beta": 1.0}, "reverse_kl"),
        ({"reduction": "batchmean"}, "'mean'"),
        ({"mask": torch.ones(2, 6)}, "booleans"),
        ({"teacher_weight": torch.ones(CLASSES + 1, 12)}, "same vocabulary"),
        ({"teacher_weight": torch.ones(CLASSES, 11)}, "teacher_weight has shape"),
        ({"teacher_hidden": torch.ones(2, 5, 12)}, "same tokens"),
    ],
)
def test_bad_input_is_named(settings, words):
    teacher = dict(zip(("teacher_hidden", "teacher_weight"), linear(12), strict=True))
    with pytest.raises(ValueError, match=words):
        losses.divergence(*linear(8), **teacher | settings)


@pytest.mark.parametrize("entropy", [False, True])
def test_a_target_that_is_no_class_is_an_error(entropy):
    with pytest.raises(IndexError, match="out of bounds"):
        losses.token_logprobs(*linear(8), targets(2, 6).fill_(CLASSES), return_entropy=entropy)
