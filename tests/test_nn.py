"""Each op as a module, and whole in torch.compile's graph."""

import pytest
import torch
import torch.nn.functional as F

from liger_lightning import nn
from tests.accuracy import BACKENDS, DEVICE
from tests.ops.compare import randn

# Inductor's own code for a CPU needs a C++ compiler, and takes long to build.
COMPILER = "inductor" if DEVICE == "cuda" else "aot_eager"
WEIGHTS = torch.linspace(0.5, 1.5, 16)


def rotated(x, cos, sin):
    return x * cos[:, None] + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin[:, None]


def case(name, backend):
    """The module, its inputs, and the same in plain PyTorch."""
    x, y, target = (
        randn(2, 5, 16).requires_grad_(),
        randn(2, 5, 16).requires_grad_(),
        randn(2, 5).abs().mul(4).long(),
    )
    target[:, 1] = -100
    smoothed = {"weight": WEIGHTS.to(DEVICE), "label_smoothing": 0.1}
    make, inputs, plain = {
        "rms": (lambda **k: nn.RMSNorm(16, **k), [x], lambda m: F.rms_norm(x, [16], m.weight, 1e-6)),
        "layer": (lambda **k: nn.LayerNorm(16, **k), [x], lambda m: F.layer_norm(x, [16], m.weight, m.bias)),
        "rope": (
            nn.RoPE,
            [x[:, None], y[:, None], x.detach(), y.detach()],
            lambda m: [rotated(t[:, None], x.detach(), y.detach()) for t in (x, y)],
        ),
        "swiglu": (nn.SwiGLU, [x, y], lambda m: F.silu(x) * y),
        "geglu": (lambda **k: nn.GeGLU("tanh", **k), [x, y], lambda m: F.gelu(x, approximate="tanh") * y),
        "gelu": (nn.GELU, [x], lambda m: F.gelu(x)),
        "loss": (
            lambda **k: nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1, **k),
            [x, target],
            lambda m: F.cross_entropy(x.mT, target, **smoothed),
        ),
        "head": (
            lambda **k: nn.LinearCrossEntropy(16, 16, True, class_weight=WEIGHTS, label_smoothing=0.1, **k),
            [x, target],
            lambda m: F.cross_entropy(m(x).mT, target, **smoothed),
        ),
        "head by row": (
            lambda **k: nn.LinearCrossEntropy(16, 16, reduction="none", **k).requires_grad_(False),
            [x, target],
            lambda m: F.cross_entropy(m(x).mT, target, reduction="none"),
        ),
    }[name]
    module = make(backend=backend).to(DEVICE)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module, inputs, plain, [x, y, *(p for p in module.parameters() if p.requires_grad)]


def with_gradients(outputs, leaves):
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    return outputs, torch.autograd.grad(sum(y.sin().sum() for y in outputs), leaves, materialize_grads=True)


@pytest.mark.parametrize(
    "name", ["rms", "layer", "rope", "swiglu", "geglu", "gelu", "loss", "head", "head by row"]
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_eager_and_in_one_graph(name, backend, launches):
    module, inputs, plain, leaves = case(name, backend)
    expected = with_gradients(plain(module), leaves)
    torch.testing.assert_close(with_gradients(module(*inputs), leaves), expected)
    assert bool(launches) == (backend == "triton")
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend=COMPILER)
    torch.testing.assert_close(with_gradients(compiled(*inputs), leaves), expected)


def test_a_compiled_head_under_autocast_follows_new_shapes_and_ignored_rows():
    head = nn.LinearCrossEntropy(16, 40, softcap=3.0, return_accuracy=True).to(DEVICE)
    compiled = torch.compile(head, fullgraph=True, backend=COMPILER)
    for rows in (8, 12, 20):
        x, target = randn(rows, 16).requires_grad_(), torch.randint(40, (rows,), device=DEVICE)
        target[::4] = -100
        with torch.autocast(DEVICE, torch.float16):
            ours, eager = compiled(x, target), head(x, target)
        torch.testing.assert_close(ours, eager)
        grads = [torch.autograd.grad(loss, (x, head.weight)) for loss, _ in (ours, eager)]
        torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-5)


def test_weights_load_from_pytorchs_modules_and_a_typo_is_refused():
    nn.RMSNorm(4).load_state_dict(torch.nn.RMSNorm(4).state_dict())
    nn.LinearCrossEntropy(4, 6, class_weight=torch.ones(6)).load_state_dict(
        torch.nn.Linear(4, 6, False).state_dict()
    )
    x = torch.randn(3, 4)
    torch.testing.assert_close(nn.RMSNorm(4, form="gemma")(x), nn.RMSNorm(4)(x))
    with pytest.raises(TypeError, match="label_smothing"):
        nn.CrossEntropyLoss(label_smothing=0.1)
