"""Second derivatives and torch.func are right, or an error whose advice works."""

import ast
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import liger_lightning
from liger_lightning import losses, ops
from liger_lightning.ops._attention import Segments
from liger_lightning.ops._convolution import convolve
from liger_lightning.ops._delta_rule import DeltaHeads, delta_rule
from liger_lightning.ops._experts import ExpertActivation, Matrices, experts
from liger_lightning.ops._gated_norm import gated_norm
from liger_lightning.ops._mamba_scan import MambaHeads, ScanSettings, scan
from liger_lightning.ops._self_attention import Heads, attend
from liger_lightning.ops._tied_embedding import embed_tied
from tests.accuracy import DEVICE
from tests.models import batch, pair, tiny

REFUSAL = r"second derivative.*liger_lightning\.revert.*backend='torch'"
GENERATOR = torch.Generator().manual_seed(0)
W, V, TEACHER = (torch.randn(shape, generator=GENERATOR).to(DEVICE) for shape in ((7, 16), (16,), (3, 16)))
TARGET = torch.tensor([1, -100, 5], device=DEVICE)
BOUNDS = torch.tensor([0, 3], dtype=torch.int32, device=DEVICE)
TABLE = TEACHER[None]


def rotated(x):
    return x * TEACHER + torch.cat([-x[:, 8:], x[:, :8]], 1) * TEACHER


def kl(x):
    student, teacher = (x @ W.T).log_softmax(-1), (TEACHER @ W.T).log_softmax(-1)
    return (teacher.exp() * (teacher - student)).sum(-1)


def entropy(x):
    logprobs = (x @ W.T).log_softmax(-1)
    return -(logprobs.exp() * logprobs).sum(-1) * (TARGET >= 0)


def summed_loss(x, target=TARGET):
    return F.cross_entropy(x @ W.T, target, reduction="sum")


# Each public op on an input of (3, 16), and the same in plain PyTorch.
PUBLIC = {
    "rms_norm": (lambda x, b: ops.rms_norm(x, V, backend=b), lambda x: F.rms_norm(x, (16,), V, 1e-6)),
    "residual": (
        lambda x, b: ops.rms_norm(x, V, residual=x.sin(), backend=b)[0],
        lambda x: F.rms_norm(x + x.sin(), (16,), V, 1e-6),
    ),
    "layer_norm": (lambda x, b: ops.layer_norm(x, V, backend=b), lambda x: F.layer_norm(x, (16,), V)),
    "swiglu": (lambda x, b: ops.swiglu(x, x.cos(), backend=b), lambda x: F.silu(x) * x.cos()),
    "rope": (
        lambda x, b: ops.rope(x[None, None], x[None, None], TABLE, TABLE, backend=b)[0].square()[0, 0],
        lambda x: rotated(x).square(),
    ),
    "cross_entropy": (
        lambda x, b: ops.cross_entropy((W @ x.T).T, TARGET, backend=b),
        lambda x: F.cross_entropy(x @ W.T, TARGET),
    ),
    "linear_cross_entropy": (
        lambda x, b: ops.linear_cross_entropy(x, W + x[0], TARGET, W[:, 0], backend=b),
        lambda x: F.cross_entropy(x @ (W + x[0]).T + W[:, 0], TARGET),
    ),
    "token_logprobs": (
        lambda x, b: losses.token_logprobs(x, W, TARGET, backend=b),
        lambda x: -F.cross_entropy(x @ W.T, TARGET, reduction="none"),
    ),
    "entropy": (lambda x, b: losses.token_logprobs(x, W, TARGET, return_entropy=True, backend=b)[1], entropy),
    "divergence": (
        lambda x, b: losses.divergence(x, W, TEACHER, W, mask=TARGET >= 0, backend=b),
        lambda x: kl(x)[::2].mean(),
    ),
    "distill": (
        lambda x, b: (
            losses.distill(
                x,
                W,
                TARGET,
                losses.TopK(TEACHER @ W.T, torch.arange(7, device=DEVICE).expand(3, 7)),
                backend=b,
            ).loss
        ),
        lambda x: (kl(x)[::2].mean() + summed_loss(x) / 2) / 2,
    ),
    "medusa": (
        lambda x, b: losses.medusa([x], [W], TARGET, backend=b).loss,
        lambda x: 0.8 * summed_loss(x, F.pad(TARGET, (0, 1), value=-100)[1:]) / 2,
    ),
}
MATRICES = Matrices(TEACHER.new_ones(1, 16, 16) * V / 8)
PRIVATE = {
    "gated_norm": lambda x, b: gated_norm(x[:, None], x[:, None], V, 1e-6, "silu", b),
    "convolution": lambda x, b: convolve(x, TEACHER.T[:, None], None, BOUNDS, "silu", b),
    "delta_rule": lambda x, b: delta_rule(
        x.repeat(1, 3), x[:, :1], x[:, 1:2], V[:1], V[:1], DeltaHeads(1, 16, 1, 16), BOUNDS, b
    ),
    "mamba": lambda x, b: scan(
        ScanSettings(MambaHeads(1, 16, 1, 16)), BOUNDS, b, x.repeat(1, 3), x[:, :1], V[:1], V[:1], V[:1]
    ),
    "attention": lambda x, b: attend(
        *[x[:, None]] * 3, Heads(16, 16, 0.25), Segments(BOUNDS, (3,), 3, None, False), b
    ),
    "experts": lambda x, b: experts(
        x.T.contiguous().T,
        TARGET[:, None] * 0,
        x[:, :1],
        MATRICES,
        MATRICES,
        ExpertActivation("silu", False),
        b,
    ),
}
FUSED = {name: ours for name, (ours, _) in PUBLIC.items() if name != "rope"} | PRIVATE


def sample():
    return torch.randn(3, 16, device=DEVICE, requires_grad=True)


def penalty(function, x):
    """The incoming gradient is a constant, and x also reaches the result by a path that is not fused."""
    (grad,) = torch.autograd.grad(function(x).sum() + x.pow(3).sum(), x, create_graph=True)
    return grad, grad.square().sum()


def test_every_autograd_function_has_the_guard():
    root = Path(liger_lightning.__file__).parent
    unguarded = [
        node.name
        for path in root.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
        and any(
            ast.unparse(base).rpartition(".")[2] in ("Function", "InplaceFunction") for base in node.bases
        )
    ]
    assert unguarded == ["FusedFunction"]


@pytest.mark.parametrize("name", FUSED)
def test_a_kernel_gives_its_gradient_and_refuses_to_have_it_differentiated(name):
    leaf = sample()
    x = leaf * 2  # `autograd.grad` visits only the nodes that lead to x, which is no leaf.
    grad, total = penalty(lambda x: FUSED[name](x, "triton"), x)
    expected = penalty(lambda x: FUSED[name](x, "torch"), x)[0]
    torch.testing.assert_close(grad, expected, rtol=1e-4, atol=1e-4)
    for wanted in (x, leaf):
        with pytest.raises(RuntimeError, match=REFUSAL):
            torch.autograd.grad(total, wanted, retain_graph=True)


@pytest.mark.parametrize(("name", "backend"), [*((name, "torch") for name in PUBLIC), ("rope", "triton")])
def test_the_advice_gives_the_second_derivative(name, backend):
    (ours, plain), x = PUBLIC[name], sample()
    got, expected = (torch.autograd.grad(penalty(f, x)[1], x) for f in (lambda x: ours(x, backend), plain))
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", PUBLIC)
def test_torch_func_and_forward_mode_are_right(name):
    (ours, plain), x, tangent = PUBLIC[name], sample().detach(), sample().detach()

    def results(function):
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent
        grad = torch.func.grad(lambda x: function(x).sum())
        return dual, torch.func.jvp(function, (x,), (tangent,)), torch.vmap(grad)(torch.stack([x, tangent]))

    torch.testing.assert_close(results(lambda x: ours(x, "triton")), results(plain), rtol=1e-3, atol=1e-4)


SETTINGS = {
    "eps": lambda x, value: ops.layer_norm(x, V, eps=value, backend="triton"),
    "z_loss": lambda x, value: ops.cross_entropy(x, TARGET, z_loss=value, backend="triton"),
    "logit_scale": lambda x, value: ops.linear_cross_entropy(x, W, TARGET, logit_scale=value),
    "softcap": lambda x, value: losses.divergence(x, losses.Head(W, softcap=value), TEACHER, W),
    "temperature": lambda x, value: losses.divergence(x, W, TEACHER, W, temperature=value, backend="triton"),
    "beta": lambda x, value: losses.divergence(x, W, TEACHER, W, "jsd", beta=value, backend="triton"),
    "lm_loss_weight": lambda x, value: losses.distill(x, W, TARGET, (TEACHER, W), lm_loss_weight=value).loss,
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_that_is_a_tensor_is_its_number_or_refused(name):
    x, value = sample(), torch.tensor(0.5)
    torch.testing.assert_close(SETTINGS[name](x, value), SETTINGS[name](x, 0.5))
    with pytest.raises(ValueError, match=f"{name} is a tensor that requires a gradient"):
        SETTINGS[name](x, value.requires_grad_())


def test_vmap_over_targets():
    x, targets = torch.randn(2, 3, 16, device=DEVICE), torch.stack([TARGET, TARGET.roll(1)])
    got = torch.vmap(torch.func.grad(lambda x, y: ops.linear_cross_entropy(x, W, y, reduction="sum")))(
        x, targets
    )
    torch.testing.assert_close(got, torch.vmap(torch.func.grad(summed_loss))(x, targets))
    with pytest.raises(RuntimeError, match="Loop over them"):
        torch.vmap(lambda x, y: losses.distill(x, W, y, (TEACHER, W)).loss)(x, targets)


def test_batched_gradients_are_refused_with_advice_that_works():
    x, upstream = sample(), torch.eye(3, device=DEVICE)

    def jacobian(y):
        return torch.autograd.grad(y, x, upstream, is_grads_batched=True)

    ours, plain = PUBLIC["token_logprobs"]
    with pytest.raises(RuntimeError, match=REFUSAL):
        jacobian(ours(x, "triton"))
    torch.testing.assert_close(jacobian(ours(x, "torch")), jacobian(plain(x)))


def test_create_graph_under_a_checkpoint():
    ours, plain = PUBLIC["swiglu"]
    grad, total = penalty(lambda x: checkpoint(ours, x, "triton", use_reentrant=False), x := sample())
    torch.testing.assert_close(grad, penalty(plain, x)[0])
    with pytest.raises(RuntimeError, match=REFUSAL):
        total.backward()


def test_the_tied_embedding_has_its_second_derivative():
    def loss(weight):
        rows, head = embed_tied(TARGET.clamp_min(0), weight, None)
        return (rows @ head.T).sin()

    assert torch.autograd.gradgradcheck(loss, W[:, :2].double().requires_grad_())


@pytest.mark.parametrize(
    ("wanted", "backend"),
    [
        ("lm_head.weight", "triton"),
        ("lm_head.weight", "torch"),
        ("model.layers.0.mlp.up_proj.weight", "torch"),
    ],
)
def test_a_penalty_on_a_rewritten_model_is_right_or_refused_until_revert(wanted, backend):
    def run(model):
        loss, weights = model(**inputs).loss, list(model.parameters())
        (grad,) = torch.autograd.grad(loss, model.get_parameter(wanted), create_graph=True)
        return torch.autograd.grad(loss + 10 * grad.square().sum(), weights)

    model, inputs = tiny(num_hidden_layers=1), batch((4, 3))
    model.set_attn_implementation("eager")
    reference, fused = pair(model, backend=backend)
    if (wanted, backend) != ("lm_head.weight", "torch"):  # That head is differentiated by its definition.
        with pytest.raises(RuntimeError, match=REFUSAL):
            run(fused)
        liger_lightning.revert(fused)
    torch.testing.assert_close(run(fused), run(reference), rtol=1e-3, atol=1e-4)
