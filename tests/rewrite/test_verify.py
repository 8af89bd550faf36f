"""`verify` catches faults that leave the loss nearly as it was, and leaves no trace."""

import pytest
import torch
import transformers

from liger_lightning import Options
from liger_lightning.block.linear import Dense
from liger_lightning.ops._rope import TorchRope, TritonRope
from liger_lightning.ops._self_attention import Heads
from liger_lightning.rewrite.trainers import TrainerRewrite
from liger_lightning.rewrite.verify import VerificationError
from tests.accuracy import DEVICE
from tests.block.test_block import with_lora
from tests.models import SIZES, assert_same, batch, loss_and_gradients, tiny

pytestmark = pytest.mark.filterwarnings("error:liger_lightning")


def verifying(model):
    """As a trainer leaves it: rewritten, with the check due at the next batch."""
    session = TrainerRewrite(model, Options(), torch.device(DEVICE))
    return session.models[model]


def zero_attention(patch, model):
    forward = Heads.forward
    patch.setattr(Heads, "forward", lambda *args: (forward(*args)[0] * 0, forward(*args)[1]))


def drop_the_window(patch, model):
    options = Heads._scoring
    patch.setattr(Heads, "_scoring", lambda *args: options(*args)._replace(window=None))


def reverse_rope(patch, model):
    for rope in (TritonRope, TorchRope):
        forward, backward = rope.forward, rope.backward
        patch.setattr(rope, "forward", backward), patch.setattr(rope, "backward", forward)


def scale_one_gradient(patch, model):
    grads, address = Dense.parameter_grads, model.model.layers[1].self_attn.v_proj.weight.data_ptr()
    patch.setattr(
        Dense,
        "parameter_grads",
        lambda self, *args: [
            x * (0.9 if self.weight.data_ptr() == address else 1) for x in grads(self, *args)
        ],
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", [None, zero_attention, drop_the_window, reverse_rope, scale_one_gradient])
def test_it_catches(fault, dtype, monkeypatch):
    """The weights are as transformers draws them, so the loss hardly depends on the layers."""
    settings = SIZES | {"hidden_size": 128, "head_dim": 32, "sliding_window": 80}
    model = transformers.MistralForCausalLM(transformers.MistralConfig(**settings)).to(DEVICE, dtype)
    fused, inputs = verifying(model), batch((150, 30))
    with torch.no_grad():
        model.model(inputs["input_ids"], use_cache=False)
    if fault is None:
        assert model(**inputs).loss.isfinite() and fused.loss_is_verified
        return
    fault(monkeypatch, model)
    with pytest.raises(VerificationError, match="away from the original's"):
        model(**inputs)


def test_it_leaves_no_gradient_hook_call_or_random_draw():
    model, inputs, calls = tiny(attention_dropout=0.3), batch(), []
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(calls.append)
    fused, results = verifying(model), []
    for _ in range(2):
        torch.manual_seed(5)
        results.append(loss_and_gradients(model, inputs))
    assert fused.loss_is_verified and len(calls) == 2 * len(list(model.parameters()))
    assert_same(*results, 0 if DEVICE == "cpu" else 2e-5)


def test_it_gives_way_to_adapters_that_are_bound_to_a_batch():
    pytest.importorskip("peft", minversion="0.18")
    model, inputs = with_lora(tiny(), task_type="CAUSAL_LM", alora_invocation_tokens=[5]), batch()
    inputs["input_ids"][:, 3] = 5
    expected = loss_and_gradients(model, inputs)
    TrainerRewrite(model, Options(), torch.device(DEVICE))
    with pytest.warns(UserWarning, match="verify was skipped|a hook watches them") as said:
        assert_same(loss_and_gradients(model, inputs), expected)
    assert any("verify was skipped" in str(warning.message) for warning in said)


@pytest.mark.parametrize("seed", range(3))
def test_no_false_alarm_where_a_gradient_is_one_noisy_number(seed):
    """DiffLlama's lambdas get a sum of many terms that nearly cancel."""
    torch.manual_seed(seed)
    model = tiny("diffllama", num_hidden_layers=6).bfloat16()
    fused = verifying(model)
    assert model(**batch()).loss.isfinite() and fused.loss_is_verified


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "gpt2"])
def test_no_false_alarm_on_trained_weights(name):
    try:
        words = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip("needs the Hugging Face Hub")
    words.pad_token = words.eos_token
    texts = [
        "The river rose all night, and by morning the lower fields were under water.",
        "Two and two make four.",
    ]
    inputs = dict(words(texts, padding=True, return_tensors="pt").to(DEVICE))
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(DEVICE).train()
    for dtype in (torch.float32, torch.bfloat16):
        fused = verifying(model.to(dtype))
        assert model(**inputs).loss < 6 and fused.loss_is_verified


def test_a_probe_that_falls_within_it_finds_the_same_plan(recwarn):
    """A model that has changed since the rewrite, as by FSDP, is probed again while it is checked."""
    model = tiny()
    verifying(model)
    model.config.note = "No earlier verdict has this setting."
    model(**batch()).loss.backward()
    assert not [str(x.message) for x in recwarn if "liger_lightning" in str(x.message)]
