"""Code whose results rest on what one short probe would not show: outside state, length, or one expert."""

import copy
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.loss import loss_utils
from transformers.models.llama import modeling_llama as llama

from liger_lightning import apply
from tests.accuracy import DEVICE
from tests.block.test_block import with_lora
from tests.models import BEFORE_4_53, BEFORE_5, assert_trains_alike, batch, loss_and_gradients, pair, tiny
from tests.rewrite.modules.test_experts import mixture
from tests.rewrite.probing.test_changed_models import assert_as_original

pytestmark = pytest.mark.filterwarnings("ignore:liger_lightning")
LONG = 40


def subclass(module, forward, **attributes):
    """`forward` is given the original's result."""
    original = type(module).forward

    def own(self, *args, **kwargs):
        return forward(self, original(self, *args, **kwargs))

    module.__class__ = type("Own", (type(module),), {"forward": own} | attributes)


def in_a_dict(mlp):
    state = {"gain": 1.0}
    subclass(mlp, lambda self, y: y * state["gain"])
    return lambda: state.update(gain=0.5)


def in_a_tensor(mlp):
    gain = torch.ones(())
    subclass(mlp, lambda self, y: y * gain)
    return lambda: gain.fill_(0.5)


def in_a_closure(mlp):
    gain = 1.0

    def change():
        nonlocal gain
        gain = 0.5

    subclass(mlp, lambda self, y: y * gain)
    return change


def in_an_object(mlp):
    run = SimpleNamespace(schedule=SimpleNamespace(gain=1.0))
    subclass(mlp, lambda self, y: y * run.schedule.gain)
    return lambda: setattr(run.schedule, "gain", 0.5)


def in_an_attributes_object(mlp):
    mlp.run = SimpleNamespace(schedule=SimpleNamespace(gain=1.0))
    subclass(mlp, lambda self, y: y * self.run.schedule.gain)
    return lambda: setattr(mlp.run.schedule, "gain", 0.5)


def in_an_attributes_function(mlp):
    gains = [1.0]
    del mlp.act_fn
    mlp.act_fn = lambda x: F.silu(x) * gains[0]
    return lambda: gains.insert(0, 0.5)


@pytest.mark.parametrize(
    "keep",
    [in_a_dict, in_a_tensor, in_a_closure, in_an_object, in_an_attributes_object, in_an_attributes_function],
)
def test_a_schedule_outside_the_module_is_followed(keep):
    model, inputs = tiny(), batch()
    change = keep(model.model.layers[1].mlp)
    apply(model)
    before = loss_and_gradients(model, inputs)["loss"]
    change()
    assert model(**inputs).loss != before
    assert_as_original(model, inputs)


@pytest.mark.parametrize("part", ["mlp", "input_layernorm", "mlp.up_proj", "mlp.act_fn"])
def test_what_a_module_collects_is_the_originals(part):
    model, inputs, seen = tiny(), batch(), []
    subclass(model.model.layers[0].get_submodule(part), lambda self, y: seen.append(y.square().mean()) or y)
    reference, fused = pair(model)
    assert not seen
    assert_trains_alike(reference, fused, lambda x: x(**inputs).loss + seen.pop())
    assert not seen


@pytest.mark.parametrize("part", ["mlp", "input_layernorm", "mlp.up_proj"])
def test_a_module_that_draws_from_pythons_generator(part):
    model, inputs = tiny(), batch()
    subclass(model.model.layers[0].get_submodule(part), lambda self, y: y * (random.random() > 0.14))
    reference, fused = pair(model)
    for seed in (0, 1):  # The second draws a number below that.
        assert_trains_alike(reference, fused, lambda x, seed=seed: random.seed(seed) or x(**inputs).loss)


@pytest.mark.parametrize("part", ["mlp", "input_layernorm", "self_attn", "mlp.up_proj", ""])
def test_a_subclass_with_no_state_and_no_branch_stays_in_the_block(part):
    model = tiny()
    subclass(model.model.layers[0].get_submodule(part), lambda self, y: y)
    reference, fused = pair(model)
    assert_trains_alike(reference, fused, batch())
    assert fused.report.ran["block"] == 2


def test_a_rotary_function_that_branches_is_left_alone(monkeypatch):
    rotate = llama.apply_rotary_pos_emb

    def damped(q, k, cos, sin):
        return rotate(q / 2 if q.shape[2] > 40 else q, k, cos, sin)

    monkeypatch.setattr(llama, "apply_rotary_pos_emb", damped)
    assert_trains_alike(*pair(tiny()), batch((50, 20)))


def test_a_loss_function_with_a_schedule_reads_the_originals_padding():
    model, inputs, schedule = tiny(), batch(), SimpleNamespace(weight=0.0)
    usual = model.loss_function
    model.loss_function = lambda logits, **given: usual(logits, **given) + schedule.weight * logits.std()
    reference, fused = pair(model)
    for schedule.weight in (0.0, 1.0):
        assert_trains_alike(reference, fused, inputs)


def test_a_lora_scale_that_is_a_tensor_gets_its_gradient():
    model = with_lora(tiny())
    model.scale = nn.Parameter(torch.tensor(0.7, device=DEVICE))
    for module in model.modules():
        if hasattr(module, "lora_A"):
            module.scaling["default"] = model.scale
    assert_trains_alike(*pair(model), batch())


def test_a_probe_leaves_a_users_tensor_as_it_was():
    model, calls = tiny(), torch.zeros(())
    subclass(model.model.layers[0].mlp, lambda self, y: y + 0 * calls.add_(1))
    apply(model)
    assert calls == 0
    model(**batch())
    assert calls == 1


def by_a_constant(self, y):
    return y / 2 if y.shape[1] > 40 else y


def by_a_global(self, y):
    return y / 2 if y.shape[1] > LONG else y


def by_an_attribute(self, y):
    return y / 2 if y.shape[1] > self.longest else y


def by_a_default(self, y, longest=40):
    return y / 2 if y.shape[1] > longest else y


def by_the_rows(self, y):
    return y if len(y) > 1 else y / 2


@pytest.mark.parametrize("damp", [by_a_constant, by_a_global, by_an_attribute, by_a_default, by_the_rows])
@pytest.mark.parametrize("part", ["mlp", "input_layernorm", "self_attn", "mlp.up_proj", ""])
def test_code_that_changes_with_the_length(part, damp):
    model = tiny()
    if BEFORE_5 and not part:
        pytest.skip("layers returned tuples")
    forward = (lambda self, y: (damp(self, y[0]), y[1])) if part == "self_attn" else damp
    subclass(model.model.layers[0].get_submodule(part), forward, longest=40)
    reference, fused = pair(model)
    for lengths in ((50, 20), (30, 25)):  # The second is over the limit only once its rows are joined.
        assert_trains_alike(reference, fused, batch(lengths))


@pytest.mark.skipif(BEFORE_4_53, reason="masks were built in each model")
def test_a_window_that_is_written_into_a_mask_function(monkeypatch):
    build = llama.create_causal_mask

    def windowed(**given):
        return build(**given, and_mask_function=lambda row, head, query, key: query - key < 30)

    monkeypatch.setattr(llama, "create_causal_mask", windowed)
    assert_trains_alike(*pair(tiny()), batch((50, 40)))


def test_attention_that_is_two_way_where_there_is_no_padding():
    model = tiny(attn_implementation="sdpa")
    for layer in model.model.layers:
        layer.self_attn.is_causal = False
    assert_trains_alike(*pair(model), batch((12, 12)))


def test_attention_that_only_flash_attention_would_run_two_way():
    model = tiny()
    model.config._attn_implementation = "flash_attention_2"
    assert "unpad" in apply(model).fused
    model.model.layers[1].self_attn.is_causal = False
    assert "unpad" not in apply(model).fused


def pooled(x):
    return x + x.mean(1, keepdim=True)


def scale_every_linear(model, patch):
    linear = F.linear
    patch.setattr(F, "linear", lambda *args: 0.9 * linear(*args))


def add_a_z_loss(model, patch):
    def loss(logits, target, *_, **__):
        return F.cross_entropy(logits, target) + logits.logsumexp(-1).square().mean()

    patch.setattr(loss_utils, "fixed_cross_entropy", loss)


def pool_in_the_last_norm(model, patch):
    subclass(model.model.norm, lambda self, y: pooled(y))


def pool_in_a_linear_layer(model, patch):
    model.model.layers[0].mlp.up_proj = copy.deepcopy(model.model.layers[0].mlp.up_proj)
    subclass(model.model.layers[0].mlp.up_proj, lambda self, y: pooled(y))


def pool_in_the_head(model, patch):
    subclass(model.lm_head, lambda self, y: pooled(y))


def pool_in_a_hook_on_the_head(model, patch):
    model.lm_head.register_forward_pre_hook(lambda _, args: (pooled(args[0]),))


def pool_in_a_hook_on_the_backbone(model, patch):
    model.model.register_forward_hook(lambda _, __, y: type(y)(pooled(y.last_hidden_state)))


@pytest.mark.parametrize(
    "change",
    [
        scale_every_linear,
        add_a_z_loss,
        pool_in_the_last_norm,
        pool_in_a_linear_layer,
        pool_in_the_head,
        pool_in_a_hook_on_the_head,
        pool_in_a_hook_on_the_backbone,
    ],
)
def test_the_first_step_after_a_change(change, monkeypatch):
    model, inputs = tiny(), batch()
    apply(model)
    before = loss_and_gradients(model, inputs)["loss"]
    change(model, monkeypatch)
    assert_as_original(model, inputs)
    assert model(**inputs).loss != before


def test_a_module_that_borrows_the_models_forward():
    reference, fused = pair(tiny())
    holder = nn.Module()
    holder.forward, inputs = fused.forward, batch()
    torch.testing.assert_close(holder(**inputs).loss, reference(**inputs).loss)
    assert fused.report.ran["block"] == 2


@pytest.mark.skipif(BEFORE_5, reason="each expert was an MLP of its own")
@pytest.mark.parametrize("rule", ["one is muted", "a capacity", "another gate"])
def test_experts_with_a_rule_of_their_own(rule, monkeypatch):
    model = mixture("qwen3_moe", num_experts=12, num_hidden_layers=1)
    stock, experts = copy.deepcopy(model), model.model.layers[0].mlp.experts

    class Own(type(experts)):
        def forward(self, x, index, weights):
            places = F.one_hot(index, 12).sum(1).cumsum(0).gather(1, index)
            return super().forward(
                x, index, weights * (index != 7 if rule == "one is muted" else places < 15)
            )

    if rule == "another gate":
        model.set_experts_implementation("batched_mm")
        monkeypatch.setattr(type(experts), "_apply_gate", lambda _, x: x[..., :16].tanh() * x[..., 16:])
    else:
        experts.__class__ = Own
    (reference, fused), inputs = pair(model), batch((60, 45))
    assert reference(**inputs).loss != stock(**inputs).loss
    assert_trains_alike(reference, fused, inputs)


@pytest.mark.parametrize(
    ("kind", "settings", "is_unpadded"),
    [
        ("AdaLoraConfig", {"total_step": 5}, True),  # It has LoRA's children, and its weights elsewhere.
        ("IA3Config", {"feedforward_modules": []}, True),
        ("LilyConfig", {}, False),  # Its router takes a mean over the batch.
    ],
)
def test_other_kinds_of_adapter(kind, settings, is_unpadded):
    peft = pytest.importorskip("peft")
    if not hasattr(peft, kind):
        pytest.skip("this peft does not have it")
    config = getattr(peft, kind)(target_modules=["q_proj", "up_proj"], **settings)
    model = peft.get_peft_model(tiny(), config).to(DEVICE)
    for weight in filter(lambda x: x.requires_grad, model.parameters()):
        weight.detach().add_(torch.randn_like(weight) * 0.1)
    report = apply(model)
    assert_as_original(model, batch())
    assert ("unpad" in report.ran) == is_unpadded


def test_an_adapter_whose_gradient_rests_on_a_mean_over_the_batch():
    peft = pytest.importorskip("peft")
    if not hasattr(peft, "VeloraConfig"):
        pytest.skip("this peft does not have it")
    velora = peft.VeloraConfig(num_groups=4, init_type="batch_average")
    config = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False, velora_config=velora)
    assert_trains_alike(*pair(peft.get_peft_model(tiny(), config).to(DEVICE)), batch())


class WithATeacher(llama.LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, labels=None, teacher=None, **more):
        output = super().forward(input_ids, attention_mask, labels=labels, **more)
        if teacher is not None:
            output.loss = output.loss + F.mse_loss(output.logits, teacher)
        return output


class PenalisedInEvaluation(llama.LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, labels=None, **more):
        output = super().forward(input_ids, attention_mask, labels=labels, **more)
        if not self.training:
            output.loss = output.loss + output.logits.square().mean()
        return output


def test_a_models_subclass_that_reads_its_logits_on_a_branch():
    model, inputs = tiny(), batch()
    model.__class__ = WithATeacher
    reference, fused = pair(model)
    assert_trains_alike(reference, fused, inputs)
    assert fused.report.ran["unpad"] == 1
    assert_trains_alike(reference, fused, inputs | {"teacher": torch.randn(3, 12, 97, device=DEVICE)})
    model.__class__ = PenalisedInEvaluation
    assert_trains_alike(*pair(model.eval()), inputs)


@pytest.mark.parametrize(
    "penalty", [lambda x: x.square().mean() if x.shape[1] > 40 else 0, lambda x: F.relu(x.abs() - 20).mean()]
)
def test_a_loss_function_with_a_limit(penalty):
    model = tiny()
    model.lm_head.weight.data.mul_(20)
    model.loss_function = lambda logits, **given: (
        loss_utils.ForCausalLMLoss(logits, **given) + penalty(logits)
    )
    assert_trains_alike(*pair(model), batch((50, 20)))


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, y: y / 2 if y.dtype == torch.float16 else y, "something else in torch.float16"),
        (lambda self, y: y / 2 if torch.is_autocast_enabled() else y, "`is_autocast_enabled`"),
        (lambda self, y: y if torch.is_grad_enabled() else y / 2, "`is_grad_enabled`"),
        (lambda self, y: y.clamp(-1e30, 1e30), "a limit on values"),
    ],
)
@pytest.mark.parametrize("part", ["mlp", "input_layernorm"])
def test_code_that_acts_otherwise_in_a_mode_or_beyond_a_value_is_not_replaced(part, forward, reason):
    model = tiny()
    subclass(model.model.layers[0].get_submodule(part), forward)
    report = apply(model)
    assert reason in dict(report.skipped)[f"model.layers.0.{part}"] and "block" not in report.fused


def test_a_patch_of_cross_entropy_runs_once(monkeypatch):
    usual = F.cross_entropy
    monkeypatch.setattr(
        F, "cross_entropy", lambda x, *args, **more: usual(x, *args, **more) + x.square().mean()
    )
    assert_trains_alike(*pair(tiny()), batch())
