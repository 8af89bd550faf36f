"""What `generate` promises on either path."""

import copy

import peft
import pytest
import torch

import liger_lightning
from liger_lightning import generate
from liger_lightning.generation.sampling import Sampling
from tests.accuracy import DEVICE
from tests.generation.support import assert_from, padded, prompts_of, seeded
from tests.models import VOCABULARY, batch, tiny

pytestmark = pytest.mark.filterwarnings(
    "error:liger_lightning. generate goes",
    "ignore:.*because (the model is not rewritten|.*other logits)",
)
PROMPTS = prompts_of(7, 2, 5)
ENDS = list(range(0, VOCABULARY, 6))


@pytest.fixture(scope="module", params=["plain", "rewritten"])
def models(request):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.5, init_lora_weights=False, r=2)
    reference = peft.get_peft_model(tiny(attention_dropout=0.0), config)
    model = copy.deepcopy(reference)
    if request.param == "rewritten":
        liger_lightning.apply(model)
    return reference.eval(), model.train()


def sample(model, prompts=PROMPTS, side="left", **options):
    defaults = {"max_new_tokens": 8, "num_return_sequences": 3, "eos_token_id": ENDS, "generator": seeded()}
    return generate(model, *padded(prompts, side), **defaults | options)


def assert_equal(ours, theirs):
    assert torch.equal(ours.tokens, theirs.tokens) and torch.equal(ours.mask, theirs.mask)
    torch.testing.assert_close(ours.logprobs, theirs.logprobs, atol=1e-4, rtol=0)


def test_greedy_tokens_are_those_of_transformers(models):
    reference, model = models
    ids, mask = padded(PROMPTS)
    theirs = reference.generate(
        input_ids=ids.clamp_min(0), attention_mask=mask, max_new_tokens=8, pad_token_id=0, do_sample=False
    )
    ours = generate(model, ids, mask, max_new_tokens=8, temperature=0)
    assert torch.equal(ours.tokens, theirs[:, 7:])
    assert_from(reference, PROMPTS, ours, 0)


def test_samples(models):
    reference, model = models
    result = sample(model, temperature=0.7, top_k=40, top_p=0.95)
    assert_from(reference, PROMPTS, result, 0.7)
    lengths, is_end = result.mask.sum(1), torch.isin(result.tokens, torch.tensor(ENDS, device=DEVICE))
    assert len(set(lengths.tolist())) > 2 and len(result.tokens.unique(dim=0)) > 6
    for length, ends in zip(lengths, is_end, strict=True):
        assert not ends[: length - 1].any() and (ends[length - 1] or length == 8)
    assert_equal(sample(model, side="right", temperature=0.7, top_k=40, top_p=0.95), result)


def test_the_models_own_settings_bend_nothing(models, monkeypatch):
    model = models[1]
    expected, config = sample(model), model.generation_config
    bent = {"repetition_penalty": 9.0, "top_k": 1, "min_new_tokens": 7, "num_beams": 2, "eos_token_id": ENDS}
    for name, value in (bent | {"suppress_tokens": list(range(50))}).items():
        monkeypatch.setattr(config, name, value)
    assert_equal(sample(model, eos_token_id=None), expected)
    assert model.generation_config is config
    assert sample(model, eos_token_id=[]).mask.all()


def test_seeds(models):
    model, state = models[1], torch.get_rng_state()
    assert not torch.equal(sample(model).tokens, sample(model, generator=seeded(1)).tokens)
    sample(model, generator=None, temperature=0)
    assert torch.equal(torch.get_rng_state(), state)
    first, second = sample(model, generator=None), sample(model, generator=None)
    assert not torch.equal(first.tokens, second.tokens)
    torch.set_rng_state(state)
    assert_equal(sample(model, generator=None), first)


def test_a_generator_for_each_prompt(models):
    together = sample(models[1], generator=list(map(seeded, range(3))), eos_token_id=[])
    alone = sample(models[1], PROMPTS[2:], generator=seeded(2), eos_token_id=[])
    assert torch.equal(together.tokens[6:], alone.tokens)


def test_training_is_left_as_it_was_and_its_updates_are_seen(models):
    model, inputs = copy.deepcopy(models[1]), batch()
    next(x for x in model.modules() if isinstance(x, torch.nn.Dropout)).eval()
    modes, trained = [x.training for x in model.modules()], [x for x in model.parameters() if x.requires_grad]

    def gradients(between):
        torch.manual_seed(1)
        with torch.autocast(DEVICE, torch.bfloat16):
            between(model)
            return torch.autograd.grad(model(**inputs).loss, trained)

    expected = gradients(lambda _: None)
    assert all(map(torch.equal, gradients(sample), expected))
    assert [x.training for x in model.modules()] == modes
    before = sample(model)
    for weight, gradient in zip(trained, expected, strict=True):
        weight.data -= gradient
    after = sample(model)
    assert not torch.equal(before.logprobs[:, 0], after.logprobs[:, 0])
    liger_lightning.revert(model)
    assert_from(model, PROMPTS, after)


@pytest.mark.parametrize("room", [6, 2])
def test_a_batch_that_does_not_fit_runs_in_parts(models, room, monkeypatch):
    model, expected = models[1], sample(models[1])

    choose = Sampling.choose

    def within_room(self, logits, *rest):
        if len(logits) > room:
            raise torch.OutOfMemoryError
        return choose(self, logits, *rest)

    monkeypatch.setattr(Sampling, "choose", within_room)
    assert_equal(sample(model), expected)
    room = 0
    with pytest.raises(torch.OutOfMemoryError), pytest.warns(UserWarning, match="goes through"):
        sample(model)
    assert model.training


def test_a_model_that_is_compiled_and_inside_a_trainers_module(models):
    class Trained(torch.nn.Sequential):
        def generate(self):
            raise AssertionError

    def refuse(graph, inputs):
        raise AssertionError("a step was compiled")

    model = copy.deepcopy(models[1])
    model.compile(backend=refuse)
    assert_equal(sample(torch.compile(Trained(model), backend=refuse)), sample(models[1]))


def test_no_prompts(models):
    result = generate(models[1], torch.zeros(0, 4, dtype=torch.long, device=DEVICE), max_new_tokens=3)
    assert [x.shape for x in result] == [(0, 0)] * 3


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite(models, temperature):
    with (
        models[1].get_output_embeddings().register_forward_hook(lambda _, __, y: y * torch.nan),
        pytest.raises(FloatingPointError, match="NaN"),
    ):
        sample(models[1], temperature=temperature)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": 1e-50}, "temperature"),
        ({"temperature": 1e39}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": 0.5}, "top_k"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_new_tokens": 15}, "learned 16 positions"),
        ({"num_return_sequences": 0}, "num_return_sequences"),
        ({"generator": []}, "0 generators came for 1"),
        ({"generator": 3}, "no torch.Generator"),
        ({"generator": [3]}, "no torch.Generator"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"input_ids": torch.tensor([3, 4])}, "one row for each"),
        ({"input_ids": torch.tensor([[3, VOCABULARY]])}, "vocabulary lacks"),
        ({"attention_mask": torch.tensor([[0, 0]])}, "Prompt 0 is empty"),
        ({"attention_mask": torch.tensor([[1, 2]])}, "0 for padding"),
        ({"attention_mask": torch.ones(1, 3)}, "shape"),
    ],
)
def test_bad_input(change, words):
    given = {"input_ids": torch.tensor([[3, 4]]), "max_new_tokens": 2} | change
    with pytest.raises(ValueError, match=words):
        generate(tiny("gpt2", n_positions=16), **given)


def test_a_model_with_no_head():
    with pytest.raises(TypeError, match="causal language model"):
        generate(tiny().model, torch.tensor([[3]]), max_new_tokens=1)
