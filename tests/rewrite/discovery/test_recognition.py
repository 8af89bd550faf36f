"""What is not our maths is declined; everything is as the reference."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from liger_lightning import apply
from liger_lightning.ops._activation import TorchActivation
from tests.accuracy import DEVICE
from tests.models import BEFORE_5, assert_trains_alike, batch, pair, tiny

ALL = {"norm", "rope", "mlp", "loss", "unpad", "block"}
MIXTURE = ALL - {"mlp"} | {"experts"}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
CAPPED = {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8}
CASES = {
    "gelu and biases": ("llama", {"hidden_act": "gelu", "mlp_bias": True, "attention_bias": True}, ALL),
    "tied": ("llama", {"tie_word_embeddings": True}, ALL),
    "eager attention": ("llama", {"attn_implementation": "eager"}, ALL),
    "relu": ("llama", {"hidden_act": "relu"}, ALL - {"mlp", "block"} | {"half_block"}),
    "one plus w": ("gemma", {}, ALL),
    "soft cap": ("gemma2", {"final_logit_softcapping": 2.0} | CAPPED | {"attn_implementation": "eager"}, ALL),
    "a cap that SDPA leaves out": ("gemma2", CAPPED, ALL),
    "two kinds of layer": (
        "gemma3_text",
        {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
        ALL,
    ),
    "parallel, q, k and v by head": ("gpt_neox", {}, ALL),
    "in turn, q, k and v by head": ("gpt_neox", {"use_parallel_residual": False}, ALL),
    "parallel, one norm": ("phi", {}, ALL),
    "neighbours rotate": ("cohere", {}, ALL),
    "some neighbours rotate": ("glm", {}, ALL),
    "squared relu": ("llama", {"hidden_act": "relu2"}, ALL),
    "some windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}, ALL),
    "head norms": ("qwen3", {}, ALL),
    "20 of 80 rotate": ("phi3", {"head_dim": 80, "partial_rotary_factor": 0.25}, ALL),
    "scaled logits": ("granite", {"logits_scaling": 3.0, "residual_multiplier": 0.5}, ALL),
    "olmo": ("olmo2", {}, ALL),
    "layers without rope": ("smollm3", {"no_rope_layers": [1, 0]}, ALL),
    "clipped": ("mpt", {"attn_config": {"clip_qkv": 1.0, "softmax_scale": 0.4}}, ALL - {"rope"}),
    "tanh gelu, no gate": ("starcoder2", {}, ALL),
    "gpt2": ("gpt2", NO_DROPOUT, ALL - {"rope"}),
    "router loss": (
        "mixtral",
        {"output_router_logits": True, "num_local_experts": 3},
        MIXTURE,
    ),
    "experts and head norms": (
        "qwen3_moe",
        {
            "output_router_logits": True,
            "num_experts": 3,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
        },
        MIXTURE,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_as_the_reference(name):
    family, settings, expected = CASES[name]
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers does not have the family")
    reference, fused = pair(tiny(family, **settings))
    if BEFORE_5 and family in ("mixtral", "qwen3_moe"):  # Each expert was an MLP of its own.
        expected = ALL - {"block"} | {"half_block"}
    if BEFORE_5 and family == "gpt2":
        expected = expected - {"block"} | {"half_block"}
    assert fused.report.fused.keys() == expected
    assert "block" in expected or fused.report.skipped
    if name == "soft cap":
        with torch.no_grad():
            for model in (reference, fused):
                model.lm_head.weight *= 4  # Logits near 10.
    assert_trains_alike(reference, fused, batch(side="left"))
    assert fused.report.ran == fused.report.fused | ({"rope": 1} if name == "layers without rope" else {})


@pytest.mark.parametrize(("name", "kind"), [("gelu", "gelu"), ("gelu_pytorch_tanh", "gelu_tanh")])
@pytest.mark.parametrize("family", ["llama", "starcoder2"])
def test_the_block_tells_the_two_gelus_apart(family, name, kind, monkeypatch):
    model, kinds, activate = tiny(family, hidden_act=name, num_hidden_layers=6), [], TorchActivation.forward
    apply(model, strict=True, backend="torch")
    monkeypatch.setattr(TorchActivation, "forward", lambda *args: kinds.append(args[-1]) or activate(*args))
    model(**batch())
    assert kinds[-6:] == [kind] * 6


@pytest.mark.parametrize("where", ["layer", "attention"])
def test_a_window_that_a_module_applies_itself_is_not_missed(where):
    """It is longer than any probe, and is in no config."""
    model = tiny(attn_implementation="eager")
    for layer in model.model.layers:
        module = layer if where == "layer" else layer.self_attn

        class Windowed(type(module)):
            def forward(self, hidden_states, *, attention_mask, **kwargs):
                far = torch.ones_like(attention_mask, dtype=torch.bool).tril(-self.window)
                hidden = attention_mask.masked_fill(far, torch.finfo(torch.float32).min)
                return super().forward(hidden_states, attention_mask=hidden, **kwargs)

        module.__class__, module.window = Windowed, 20
    reference, fused = pair(model)
    assert_trains_alike(reference, fused, batch((40, 33)))


def test_dropout_keeps_the_models_own_attention():
    report = apply(tiny(attention_dropout=1e-6).eval())
    assert "block" not in report.fused and "LlamaAttention runs its own code" in str(report)


class Norm(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.weight, self.tiny_number, self.finish = nn.Parameter(torch.ones(8)), 1e-6, finish

    def forward(self, x):
        unit = x.float() * (x.float().square().mean(-1, keepdim=True) + self.tiny_number).rsqrt()
        return self.finish(self, unit.to(x.dtype), x)


@pytest.mark.parametrize(
    ("finish", "fused"),
    [
        (lambda self, unit, x: self.weight * unit, True),
        (lambda self, unit, x: self.weight * unit * 1.001, False),
        (lambda self, unit, x: self.weight.detach() * unit, False),
        (lambda self, unit, x: self.weight * F.dropout(unit, 1e-6, self.training), False),
        (lambda self, unit, x: self.weight * unit * (x.abs() < 1e4), False),
        (lambda self, unit, x: (self.weight * unit).float(), False),
        (lambda self, unit, x: self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6), False),
    ],
)
def test_a_norm_is_known_by_what_it_does(finish, fused):
    report = apply(nn.Sequential(Norm(finish)).eval())
    assert report.fused == ({"norm": 1} if fused else {})
    assert any(path == "0" for path, _ in report.skipped) != fused


class Feed(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.c, self.b, self.a, self.join = nn.Linear(12, 8), nn.Linear(8, 12), nn.Linear(8, 12), join

    def forward(self, x):
        return self.c(self.join(self.a(x), self.b(x)))


@pytest.mark.parametrize(
    ("join", "fused"),
    [
        (lambda a, b: F.silu(a) * b, True),
        (lambda a, b: F.gelu(b, approximate="tanh") * a, True),
        (lambda a, b: F.silu(a.clamp(max=100)) * b, False),
        (lambda a, b: a * torch.sigmoid(1.702 * a) * b, False),
        (lambda a, b: F.dropout(F.silu(a) * b, 1e-6), False),
    ],
)
def test_an_mlp_is_known_by_what_it_does(join, fused):
    module, x = Feed(join), torch.randn(4, 8)
    expected = module(x)
    assert apply(module).fused == ({"mlp": 1} if fused else {})
    torch.testing.assert_close(module(x), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_torchs_own_rmsnorm_keeps_its_default_eps(dtype):
    model = torch.nn.Sequential(torch.nn.RMSNorm(48)).to(DEVICE, dtype)
    x = torch.randn(3, 48, device=DEVICE, dtype=dtype) * 1e-4  # Here eps outweighs the mean square.
    expected = model(x)
    assert apply(model).fused == {"norm": 1}
    torch.testing.assert_close(model(x), expected)
