"""The rewrite loses, misses and leaks nothing."""

import copy
import inspect
import io
import pickle
import sys

import pytest
import torch
from torch import nn

import liger_lightning
from liger_lightning import Options, apply, revert
from tests.accuracy import BACKENDS, DEVICE
from tests.models import BEFORE_5, assert_same, assert_trains_alike, batch, loss_and_gradients, pair, tiny

LEAVES = {"block": False, "unpad": False}
FAMILIES = {"llama": {}, "qwen2": {}, "mistral": {"sliding_window": 4}, "mpt": {}}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("options", [LEAVES, {}], ids=["leaves", "blocks"])
@pytest.mark.parametrize("family", FAMILIES)
def test_same_loss_and_gradients(family, options, backend, launches):
    reference, fused = pair(tiny(family, **FAMILIES[family]), backend=backend, strict=True, **options)
    counts = {"norm": 5, "mlp": 2, "loss": 1} | ({} if family == "mpt" else {"rope": 2})
    assert fused.report.fused == counts | ({} if options else {"unpad": 1, "block": 2})
    assert fused.report.backend == backend
    assert_trains_alike(reference, fused, batch((6, 3)))
    expected = {"norm_backward_kernel": 5, "activation_backward_kernel": 2, "cross_entropy_kernel": 1}
    expected["rope_kernel"] = 0 if family == "mpt" else 4
    assert {name: launches.count(name) for name in expected} == {
        name: count * (backend == "triton") for name, count in expected.items()
    }


@pytest.mark.parametrize(
    ("option", "kernel"),
    [("norm", "norm_"), ("rope", "rope_"), ("mlp", "activation_"), ("loss", "cross_entropy_")],
)
def test_a_rewrite_that_is_off_does_not_run(option, kernel, launches):
    reference, fused = pair(tiny(), backend="triton", **{option: False})
    assert_trains_alike(reference, fused, batch((5, 3)))
    assert option not in fused.report.fused
    assert launches and not any(name.startswith(kernel) for name in launches)


def test_parameters_keys_and_an_existing_optimizer_are_kept():
    model, inputs = tiny("qwen2"), batch()
    reference, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0.1)
    parameters, classes = list(model.parameters()), [type(module) for module in model.modules()]
    module_globals = dict(vars(sys.modules[type(model).__module__]))
    apply(model)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert classes == [type(module) for module in model.modules()]
    assert module_globals == vars(sys.modules[type(model).__module__])
    assert list(model.state_dict()) == list(reference.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(reference.forward)
    for trained, stepper in (
        (model, optimizer),
        (reference, torch.optim.SGD(reference.parameters(), lr=0.1)),
    ):
        trained(**inputs).loss.backward()
        stepper.step()
    assert_same(model.state_dict(), reference.state_dict())


def test_twice_copied_pickled_and_reverted():
    student, inputs = tiny(), batch()
    teacher = copy.deepcopy(student)
    before = teacher(**inputs)
    assert apply(student) == apply(student)
    assert_trains_alike(teacher, student, inputs)
    assert not any("forward" in vars(module) for module in teacher.modules())
    assert torch.equal(teacher(**inputs).logits, before.logits)

    for duplicate in (copy.deepcopy(student), pickle.loads(pickle.dumps(student))):
        other = tiny()
        duplicate.load_state_dict(other.state_dict())
        assert type(duplicate(**inputs).logits) is not torch.Tensor  # Still fused.
        assert_trains_alike(other, duplicate, inputs)
        assert all(parameter.grad is None for parameter in student.parameters())

    revert(student)
    assert not any("forward" in vars(module) for module in student.modules())
    after = student(**inputs)
    assert torch.equal(after.logits, before.logits) and torch.equal(after.loss, before.loss)


def test_saved_files_hold_no_trace(tmp_path):
    reference, fused = pair(tiny())
    for name, model in (("reference", reference), ("fused", fused)):
        model.save_pretrained(tmp_path / name)
    for path in (tmp_path / "reference").iterdir():
        assert path.read_bytes() == (tmp_path / "fused" / path.name).read_bytes()
    stream = io.BytesIO()
    torch.save(fused.state_dict(), stream)
    assert b"liger" not in stream.getvalue()


def test_a_loaded_model_stays_fused_through_eval_and_train(tmp_path):
    made = tiny()
    made.save_pretrained(tmp_path)
    model = type(made).from_pretrained(tmp_path)
    had_hub_kernels, before = getattr(model, "use_kernels", False), model(**batch_on_cpu()).logits
    apply(model)
    patched = [module for module in model.modules() if "forward" in vars(module)]
    model.train().eval().train()
    assert patched == [module for module in model.modules() if "forward" in vars(module)]
    assert_trains_alike(made, model.to(DEVICE), batch())
    revert(model.cpu())
    assert getattr(model, "use_kernels", False) == had_hub_kernels
    assert torch.equal(model.eval()(**batch_on_cpu()).logits, before)


def batch_on_cpu():
    return {"input_ids": torch.arange(9)[None]}


def test_the_random_state_is_left_alone():
    model = tiny(attention_dropout=0.1)
    state = torch.get_rng_state()
    apply(model)
    assert torch.equal(state, torch.get_rng_state())


def test_no_real_weight_is_read():
    real = tiny()
    with torch.device("meta"), torch.inference_mode():
        empty = type(real)(real.config)
        report = apply(empty)
    assert report.fused == apply(real).fused


def test_models_inside_another_module():
    holder = nn.ModuleDict({"student": tiny(), "teacher": tiny("mpt")})
    assert apply(holder).fused == {"norm": 10, "rope": 2, "mlp": 4, "loss": 2, "unpad": 2, "block": 4}


def test_an_unknown_architecture_is_said_aloud():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    report = apply(model)
    assert report.fused == {}
    assert "fused    nothing" in str(report)
    assert [path for path, _ in report.skipped] == ["1", "", ""]
    assert "no MLP was found" in str(report) and "no module takes labels" in str(report)


def test_strict_raises_and_changes_nothing():
    model = tiny(hidden_act="relu")
    with pytest.raises(RuntimeError, match=r"model\.layers\.\*\.mlp x2: mlp: it is not an MLP"):
        apply(model, strict=True)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_forward_that_someone_replaced_is_left_alone():
    def doubled(x):
        return 2 * x

    def liger_kernels(x):
        return 3 * x

    liger_kernels.__module__ = "liger_kernel.transformers.rms_norm"
    model = tiny()
    model.model.norm.forward, model.model.layers[0].input_layernorm.forward = doubled, liger_kernels
    reference, fused = pair(model)
    reasons = dict(fused.report.skipped)
    assert "something else" in reasons["model.norm"]
    assert "Liger-Kernel" in reasons["model.layers.0.input_layernorm"]
    assert_trains_alike(reference, fused, batch())
    revert(fused)
    assert fused.model.norm.forward is doubled


@pytest.mark.parametrize("hooks_first", [True, False])
def test_device_hooks_keep_working(hooks_first):
    hooks = pytest.importorskip("accelerate.hooks")
    reference, inputs = tiny(), batch()
    fused = copy.deepcopy(reference)
    steps = [lambda: hooks.attach_align_device_hook(fused, execution_device=DEVICE), lambda: apply(fused)]
    for step in steps if hooks_first else reversed(steps):
        step()
    assert type(fused(**inputs).logits) is not torch.Tensor
    assert_trains_alike(reference, fused, inputs)
    revert(fused)
    assert torch.equal(fused(**inputs).logits, reference(**inputs).logits)


@pytest.mark.parametrize("family", ["llama", "mpt"])
@pytest.mark.filterwarnings("ignore:liger_lightning")
def test_other_ways_to_call_the_model(family):
    reference, fused = pair(tiny(family))
    inputs = batch()
    tokens, mask = inputs["input_ids"], inputs["attention_mask"]
    torch.testing.assert_close(
        *(m(tokens, attention_mask=mask, logits_to_keep=2).logits for m in (fused, reference))
    )
    assert_trains_alike(reference, fused, inputs | {"an_extra_keyword": 1})
    assert_trains_alike(reference, fused, inputs | {"num_items_in_batch": torch.tensor(50, device=DEVICE)})
    assert_trains_alike(
        reference, fused, inputs | {"shift_labels": inputs["labels"].roll(-1, 1).clamp_max(50)}
    )
    if not (BEFORE_5 and family == "mpt"):  # It did not have the argument.
        assert_trains_alike(reference, fused, inputs | {"logits_to_keep": 4, "labels": tokens[:, -4:]})
    assert_trains_alike(reference, fused, lambda model: model(**inputs, return_dict=False)[0])
    assert_trains_alike(
        reference, fused, lambda model: model(**inputs, output_hidden_states=True).hidden_states[1].sum()
    )
    caches = [model(**inputs, use_cache=True).past_key_values for model in (fused, reference)]
    assert len(caches[0]) == len(caches[1]) == 2

    left = batch(side="left")
    prompt = {"input_ids": left["input_ids"], "attention_mask": left["attention_mask"], "pad_token_id": 0}
    for use_cache in (True, False):
        replies = [
            m.eval().generate(**prompt, max_new_tokens=4, use_cache=use_cache) for m in (fused, reference)
        ]
        assert torch.equal(*replies)


def test_users_hooks_fire_with_the_callers_shapes():
    reference, fused = pair(tiny())
    inputs, seen = batch(), []
    for model in (reference, fused):
        for name in (
            "model.layers.0",
            "model.layers.1.mlp.act_fn",
            "model.layers.1.self_attn.q_proj",
            "lm_head",
        ):
            model.get_submodule(name).register_forward_hook(lambda module, args, output: seen.append(output))
    with pytest.warns(UserWarning, match="hook"):
        assert_trains_alike(reference, fused, inputs)
    torch.testing.assert_close(seen[:4], seen[4:], rtol=1e-4, atol=1e-4)


def test_embeddings_resized_after_the_rewrite():
    reference, fused = pair(tiny())
    for model in (reference, fused):
        model.resize_token_embeddings(128, mean_resizing=False)
    fused.load_state_dict(reference.state_dict())
    assert type(fused(**batch()).logits) is not torch.Tensor
    assert_trains_alike(reference, fused, batch())


@pytest.mark.parametrize("part", ["whole", "layers", "norms"])
def test_compiled_equals_eager(part):
    reference, fused = pair(tiny(), **({} if part != "norms" else LEAVES))
    inputs = batch()
    if part == "whole":
        loss_and_gradients(torch.compile(fused, backend="aot_eager"), inputs)
    for layer in fused.model.layers if part != "whole" else ():
        layer.compile(backend="aot_eager")
    runner = torch.compile(fused, backend="aot_eager") if part == "whole" else fused
    assert_same(
        loss_and_gradients(fused, lambda _: runner(**inputs).loss), loss_and_gradients(reference, inputs)
    )


def test_bad_options_are_named():
    for error, message, options in [
        (TypeError, "Did you mean 'keep_logits'", {"keep_logit": True}),
        (ValueError, "norm='false' is not a switch", {"norm": "false"}),
        (ValueError, "backend='cuda' is unknown", {"backend": "cuda"}),
        (ValueError, "acts on fused blocks", {"recompute": "full", "block": False}),
    ]:
        with pytest.raises(error, match=message):
            apply(nn.Identity(), **options)
    with pytest.raises(TypeError, match="not a str"):
        apply("gpt2")
    with pytest.raises(AttributeError):
        Options().norm = False


def test_the_public_names():
    assert liger_lightning.__all__ == ["Options", "Report", "apply", "generate", "losses", "ops", "revert"]
    assert all(hasattr(liger_lightning, name) for name in liger_lightning.__all__)
