"""Both cross-entropy ops, against `F.cross_entropy` on full logits."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from liger_lightning import ops
from liger_lightning.ops import _chunked_head as chunked
from tests.accuracy import BACKENDS, DEVICE, DTYPES, HALF_DTYPES, assert_accurate, distance
from tests.ops.compare import check, randn, wide

CLASSES = 83
OPTIONS = {
    "mean": {},
    "sum": {"reduction": "sum"},
    "none": {"reduction": "none"},
    "ignore_7": {"ignore_index": 7},
    "smoothing": {"label_smoothing": 0.1},
    "weights": {"weight": True},
    "z_loss": {"z_loss": 0.01},
    "softcap": {"softcap": 2.0},
    "wide_softcap": {"softcap": 30.0},
    "scale": {"logit_scale": 0.3},
    "all": {"weight": True, "label_smoothing": 0.2, "z_loss": 0.01, "softcap": 5.0, "logit_scale": 1.7},
}


def plain(logits, target, z_loss=0.0, softcap=None, logit_scale=1.0, weight=None, reduction="mean", **rest):
    z = wide(logits).flatten(0, -2) * logit_scale
    z = z if softcap is None else softcap * (z / softcap).tanh()
    flat, weight = target.flatten(), None if weight is None else weight.to(z)
    loss = F.cross_entropy(z, flat, weight, reduction=reduction, **rest)
    if z_loss:
        kept = flat != -100
        row_weight = torch.ones_like(z[kept, 0]) if weight is None else weight[flat[kept]]
        loss = loss + z_loss * (row_weight * z[kept].logsumexp(-1) ** 2).sum() / row_weight.sum()
    return loss.view(target.shape) if reduction == "none" else loss


def targets(*shape, classes=CLASSES, ignore_index=-100):
    target = torch.randint(classes, shape, device=DEVICE)
    target.view(-1)[1::4] = ignore_index
    return target


def case(name):
    options = dict(OPTIONS[name])
    if "weight" in options:
        options["weight"] = torch.rand(CLASSES, device=DEVICE) + 0.1
    return options, targets(2, 6, ignore_index=options.get("ignore_index", -100))


@pytest.fixture
def chunk_rows(monkeypatch):
    return lambda rows: monkeypatch.setattr(chunked, "CHUNK_ROWS", rows)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPTIONS)
def test_cross_entropy(name, dtype, backend, launches):
    options, target = case(name)
    logits = randn(2, 6, CLASSES, dtype=dtype, scale=5)
    check(
        lambda z: ops.cross_entropy(z, target, backend=backend, **options),
        lambda z: plain(z, target, **options),
        logits,
    )
    assert len(launches) == (2 if backend == "triton" else 0)


def check_linear(target, options, backend, *inputs, work=None, autocast=False, upstream=1.0):
    """Compare the loss of each row, or the reduced one, and every gradient."""
    ours_options = {"class_weight" if key == "weight" else key: value for key, value in options.items()}

    def run(function, dtype=None):
        leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
        with torch.autocast(DEVICE, work, enabled=autocast and dtype is None):
            loss = function(*leaves)
        return loss, *torch.autograd.grad(loss, leaves, upstream * torch.ones_like(loss))

    def reference(*leaves):
        return plain(F.linear(*leaves), target, **options)

    ours = run(
        lambda h, w, b=None: ops.linear_cross_entropy(h, w, target, b, backend=backend, **ours_options)
    )
    for index, results in enumerate(zip(ours, run(reference), run(reference, torch.float64), strict=True)):
        assert_accurate(*results, f"result {index}", work)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPTIONS)
def test_linear_cross_entropy(name, dtype, backend, chunk_rows, launches):
    chunk_rows(4)
    options, target = case(name)
    inputs = randn(2, 6, 24, dtype=dtype), randn(CLASSES, 24, dtype=dtype), randn(CLASSES, dtype=dtype)
    check_linear(target, options, backend, *inputs, work=dtype, upstream=0.75)
    assert ("cross_entropy_kernel" in launches) == (backend == "triton")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("with_bias", [False, True])
def test_fp32_weights_under_autocast(with_bias, dtype, backend, chunk_rows):
    chunk_rows(5)
    inputs = [randn(12, 24), randn(CLASSES, 24), randn(CLASSES)][: 2 + with_bias]
    check_linear(targets(12), {}, backend, *inputs, work=dtype, autocast=True)


@pytest.mark.parametrize("chunks", [1, 4, 256])
def test_bf16_in_one_chunk_and_in_many(chunks, chunk_rows):
    chunk_rows(1024 // chunks)
    inputs = randn(1024, 32, dtype=torch.bfloat16), randn(CLASSES, 32, dtype=torch.bfloat16, scale=0.2)
    check_linear(torch.randint(CLASSES, (1024,), device=DEVICE), {}, "auto", *inputs, work=torch.bfloat16)


def test_a_frozen_head_takes_smaller_chunks(monkeypatch):
    assert [chunked.most_rows(width, True) for width in (896, 2048, 4096, 8192)] == [4096, 2048, 1024, 1024]
    sizes, make = [], chunked.logit_buffer
    monkeypatch.setattr(chunked, "logit_buffer", lambda x, *shape: sizes.append(shape[0]) or make(x, *shape))
    monkeypatch.setattr(chunked, "FROZEN_VALUES", 1)
    hidden, weight = (torch.randn(rows, 8, device=DEVICE, requires_grad=True) for rows in (2000, CLASSES))
    target = torch.randint(CLASSES, (2000,), device=DEVICE)
    losses = [ops.linear_cross_entropy(hidden, w, target) for w in (weight, weight.detach())]
    torch.testing.assert_close(*(torch.autograd.grad(2000 * loss, hidden)[0] for loss in losses))
    assert sizes == [2048, 1024]


def test_fp16_with_a_loss_scale_keeps_small_gradients():
    classes = 32768 if DEVICE == "cuda" else 2048
    inputs = randn(8192, 8, dtype=torch.float16), randn(classes, 8, dtype=torch.float16, scale=0.01)
    target = torch.randint(64, (8192,), device=DEVICE)
    check_linear(target, {}, "auto", *inputs, work=torch.float16, upstream=65536.0)
    # Classes that are never a target get only the small part of the gradient, so judge them apart.
    hidden, weight = inputs
    grads = []
    for function, dtype in ((ops.linear_cross_entropy, torch.float16), (None, torch.float32)):
        leaf = weight.detach().to(dtype).requires_grad_()
        loss = function(hidden, leaf, target) if function else plain(F.linear(hidden.float(), leaf), target)
        grads.append(torch.autograd.grad(loss * 65536, leaf)[0][64:])
    assert distance(*grads) < 2 * torch.finfo(torch.float16).eps


@pytest.mark.parametrize("classes", [1, 896, 18432])
def test_vocabulary_sizes(classes):
    target = targets(3, classes=classes)
    check(
        lambda z: ops.cross_entropy(z, target, backend="triton"),
        lambda z: plain(z, target),
        randn(3, classes),
    )
    check_linear(target, {}, "triton", randn(3, 16), randn(classes, 16, scale=0.3))


def test_masked_classes():
    logits, target = randn(2, 20000), torch.tensor([19000, 19999], device=DEVICE)
    logits[:, :17000] = -math.inf
    check(lambda z: ops.cross_entropy(z, target, backend="triton"), lambda z: plain(z, target), logits)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_value_worked_out_on_paper(backend):
    logits = torch.tensor([[1.0, 3.0], [1.0, 1.0], [9.0, 9.0]], device=DEVICE).log()
    target = torch.tensor([1, 1, -100], device=DEVICE)
    for loss, accuracy in (
        ops.cross_entropy(logits, target, return_accuracy=True, backend=backend),
        ops.linear_cross_entropy(
            logits, torch.eye(2, device=DEVICE), target, return_accuracy=True, backend=backend
        ),
    ):
        assert loss.item() == pytest.approx((math.log(4 / 3) + math.log(2)) / 2)
        assert accuracy.item() == 0.5  # A tie goes to the first class, as in argmax.


@pytest.mark.parametrize("backend", BACKENDS)
def test_accuracy_over_several_blocks(backend):
    logits = randn(6, 20000).round()
    target = logits.argmax(-1)
    target[0], target[1] = -100, (target[1] + 1) % 20000
    assert ops.cross_entropy(logits, target, return_accuracy=True, backend=backend)[
        1
    ].item() == pytest.approx(0.8)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rows", [0, 4])
def test_no_targets_give_zero_loss_and_zero_gradients(rows, backend):
    leaves = [x.requires_grad_() for x in (randn(rows, 8), randn(5, 8), randn(5))]
    target = torch.full((rows,), -100, device=DEVICE)
    for loss in (
        ops.linear_cross_entropy(leaves[0], leaves[1], target, leaves[2], backend=backend),
        ops.cross_entropy(F.linear(*leaves), target, backend=backend),
    ):
        assert loss.item() == 0
        for grad, leaf in zip(torch.autograd.grad(loss, leaves), leaves, strict=True):
            assert torch.equal(grad, torch.zeros_like(leaf))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("label", [200_000, 128_256, -1])
def test_a_label_out_of_range_is_an_error(label, backend):
    target = torch.tensor([3, label], device=DEVICE)
    with pytest.raises(IndexError, match=f"{label} is out of bounds"):
        ops.linear_cross_entropy(randn(2, 2), randn(128_256, 2), target, backend=backend)
    if (backend, DEVICE) != ("torch", "cuda"):  # There PyTorch's own assertion would end the process.
        with pytest.raises(IndexError, match=f"{label} is out of bounds"):
            ops.cross_entropy(randn(2, 128_256), target, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_second_loss_and_a_second_backward(backend):
    target = targets(8)

    def twice(first_loss):
        torch.manual_seed(1)
        hidden, weight = randn(8, 16).requires_grad_(), randn(CLASSES, 16).requires_grad_()
        logits = hidden @ weight.T
        before = logits.detach().clone()
        loss = 3 * first_loss(hidden, weight, logits) + logits.square().mean()
        loss.backward(retain_graph=True)
        loss.backward()
        assert torch.equal(logits, before)
        return hidden.grad, weight.grad

    expected = twice(lambda h, w, z: plain(z, target))
    torch.testing.assert_close(twice(lambda h, w, z: ops.cross_entropy(z, target, backend=backend)), expected)
    torch.testing.assert_close(
        twice(lambda h, w, z: ops.linear_cross_entropy(h, w, target, backend=backend)), expected
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_token_weights(backend):
    weights, target = torch.arange(8, device=DEVICE) % 4, targets(8)
    check_linear(target, {"reduction": "none"}, backend, randn(8, 16), randn(CLASSES, 16), upstream=weights)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("mode", "products"), [("train", 3), ("frozen head", 2), ("no_grad", 1)])
def test_only_the_needed_products_run(mode, products, backend):
    hidden, weight = randn(8, 16).requires_grad_(), randn(CLASSES, 16).requires_grad_(mode != "frozen head")
    with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(mode != "no_grad"):
        loss = ops.linear_cross_entropy(hidden, weight, targets(8), backend=backend)
        if loss.requires_grad:
            loss.backward()
    assert counter.get_total_flops() == products * 2 * 6 * 16 * CLASSES  # Two of the 8 rows are ignored.
    assert (weight.grad is not None) == (mode == "train")


def test_compiled_equals_eager():
    target, inputs = targets(8), (randn(8, 16).requires_grad_(), randn(CLASSES, 16).requires_grad_())

    def step(hidden, weight):
        hidden = ops.rms_norm(hidden, weight[0])
        return ops.linear_cross_entropy(hidden, weight, target) + ops.cross_entropy(hidden @ weight.T, target)

    eager, compiled = step(*inputs), torch.compile(step, backend="aot_eager")(*inputs)
    torch.testing.assert_close(compiled, eager)
    torch.testing.assert_close(torch.autograd.grad(compiled, inputs), torch.autograd.grad(eager, inputs))


def test_bad_input_is_named():
    hidden, weight, target = randn(4, 8), randn(5, 8), targets(4, classes=5)
    for error, message, arguments, options in [
        (ValueError, "one target a row", (hidden, weight, target[:3]), {}),
        (ValueError, r"\(classes, width\)", (hidden, weight.T, target), {}),
        (TypeError, "torch.int64", (hidden, weight, target.float()), {}),
        (TypeError, "use autocast", (hidden.half(), weight, target), {}),
        (ValueError, "reduction='avg'", (hidden, weight, target), {"reduction": "avg"}),
        (ValueError, "softcap=0", (hidden, weight, target), {"softcap": 0}),
        (ValueError, "class weights", (hidden, weight, target), {"class_weight": randn(4)}),
    ]:
        with pytest.raises(error, match=message):
            ops.linear_cross_entropy(*arguments, **options)
