"""`output.logits` after a fused loss: built on first use, differentiable, never stale."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F

from liger_lightning import apply, ops
from tests.accuracy import DEVICE
from tests.models import (
    VOCABULARY,
    assert_same,
    assert_trains_alike,
    batch,
    gradients,
    loss_and_gradients,
    pair,
    tiny,
)
from tests.peaks import full_logits

DENSE = (6, 6)


@pytest.fixture(scope="module")
def made():
    torch.manual_seed(0)
    return pair(tiny())


@pytest.fixture
def models(made):
    return copy.deepcopy(made)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [True, False])
def test_labels_decide_and_no_full_logits_exist(models, mode, training):
    reference, fused = (model.train(training) for model in models)
    inputs = batch()
    with mode(), full_logits(VOCABULARY, 3 * 12) as seen:
        output = fused(**inputs)
        assert output.logits.shape == (3, 12, VOCABULARY) and not seen
        expected = reference(**inputs)
        assert seen
        real = inputs["attention_mask"].bool()
        torch.testing.assert_close((output.loss, output.logits[real]), (expected.loss, expected.logits[real]))
        assert output.logits.isfinite().all()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def changed_in_place(logits, labels):
    view, copied = logits.view(-1, VOCABULARY), logits * 2
    logits[..., 0] = -5.0
    return F.cross_entropy(view, labels.flatten()) + copied.square().mean()


def first_used_without_grad(logits, labels):
    with torch.no_grad():
        logits.argmax(-1)
    return logits.square().mean()


USES = {
    "elementwise": lambda z, y: z.square().mean(),
    "as a second argument": lambda z, y: (y[..., None] * z).mean(),
    "own cross-entropy": lambda z, y: F.cross_entropy(
        z.view(-1, VOCABULARY), y.flatten(), label_smoothing=0.1
    ),
    "shifted": lambda z, y: F.cross_entropy(z[:, :-1].reshape(-1, VOCABULARY) / 2, y[:, 1:].flatten()),
    "classes second": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "soft targets": lambda z, y: F.cross_entropy(z.flatten(0, 1), F.one_hot(y.flatten(), VOCABULARY).float()),
    "some classes": lambda z, y: F.cross_entropy(z.narrow(2, 0, 9).flatten(0, 1), y.flatten() % 9),
    "negated cap": lambda z, y: F.cross_entropy(-3 * (z.flatten(0, 1) / 2).tanh(), y.flatten()),
    "detached": lambda z, y: F.cross_entropy(z.flatten(0, 1).detach(), y.flatten()),
    "custom function": lambda z, y: F.cross_entropy(Reverse.apply(z).flatten(0, 1), y.flatten()) / 2,
    "our op": lambda z, y: ops.cross_entropy(z, y, backend="triton"),
    "in place": changed_in_place,
    "no_grad first": first_used_without_grad,
}


@pytest.mark.parametrize("use", USES)
def test_logits_feed_a_second_loss(models, use):
    inputs = batch(DENSE)

    def both(model):
        output = model(**inputs)
        # The reference's loss has saved its logits' softmax, not the logits, so they may be changed.
        return output.loss + USES[use](output.logits, inputs["input_ids"])

    assert_trains_alike(*models, both)


def test_backward_twice(models):
    inputs = batch()

    def twice(model):
        loss = model(**inputs).loss
        loss.backward(retain_graph=True)
        return 3 * loss

    assert_trains_alike(*models, twice)


def test_logits_leave_the_process(models):
    inputs = batch(DENSE)
    with torch.no_grad():
        expected = models[0](**inputs).logits.cpu()
        for export in (
            torch.Tensor.tolist,
            lambda z: z.cpu().numpy(),
            copy.deepcopy,
            lambda z: pickle.loads(pickle.dumps(z)),
        ):
            torch.testing.assert_close(torch.as_tensor(export(models[1](**inputs).logits)).cpu(), expected)
        assert repr(models[1](**inputs).logits).startswith("tensor(")


def step_by_hand(model):
    model.lm_head.weight.data -= model.lm_head.weight.grad


@pytest.mark.parametrize(
    "update",
    [
        lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
        lambda model: model.load_state_dict(tiny().state_dict()),
        lambda model: model.lm_head.weight.untyped_storage().resize_(0),
        step_by_hand,
    ],
)
def test_never_stale(models, update):
    reference, fused = models
    inputs = batch(DENSE)
    late, early = fused(**inputs), fused(**inputs)
    set_aside = early.logits.detach()
    late.loss.backward()
    update(fused)
    with pytest.raises(RuntimeError, match="keep_logits=True"):
        late.logits.sum()
    torch.testing.assert_close(set_aside, reference(**inputs).logits)


def test_a_frozen_head_gets_no_gradient_and_keeps_its_logits(models):
    inputs = batch(DENSE)
    for model in models:
        model.lm_head.requires_grad_(False)
    assert_trains_alike(*models, inputs)
    output = models[1](**inputs)
    output.loss.backward()
    torch.optim.SGD(models[1].parameters(), lr=1).step()
    assert models[1].lm_head.weight.grad is None
    torch.testing.assert_close(output.logits, models[0](**inputs).logits)


def test_keep_logits():
    reference, fused = pair(tiny(), keep_logits=True)
    assert type(fused(**batch()).logits) is torch.Tensor
    assert_trains_alike(reference, fused, batch())


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite", "cohere"])
@pytest.mark.parametrize(
    "use",
    [
        lambda output: None,
        lambda output: output.loss.backward(),
        lambda output: output.logits.tanh(),
        lambda output: output.logits.exp(),
    ],
    ids=["no backward", "backward", "recorded", "built"],
)
def test_outputs_are_freed_without_the_garbage_collector(family, use):
    """A soft cap's node saves its own output, and the fused loss never runs that node."""
    fused = pair(tiny(family))[1]
    gc.disable()
    try:
        output = fused(**batch())
        use(output)
        hidden = weakref.ref(output.logits.call.hidden)
        del output
        assert hidden() is None
    finally:
        gc.enable()


def test_no_target_gives_zero_loss_and_zero_gradients(models):
    inputs = batch()
    inputs["labels"].fill_(-100)
    for mask in (inputs["attention_mask"], torch.zeros_like(inputs["attention_mask"])):
        results = loss_and_gradients(models[1], inputs | {"attention_mask": mask})
        assert all(value is not None and not value.any() for value in results.values())


@pytest.mark.parametrize("label", [200_000, -1])
@pytest.mark.filterwarnings("ignore:liger_lightning")
def test_a_label_out_of_range_is_an_error(models, label):
    inputs = batch()
    inputs["labels"][0, 5] = label
    with pytest.raises(IndexError, match=f"{label} is out of bounds"):
        models[1](**inputs)


def test_a_loss_function_of_the_users_own(models):
    def every_position(logits, labels, vocab_size, **_):
        return (
            F.cross_entropy(logits.flatten(0, 1), labels.flatten().clamp_min(0)) + logits.logsumexp(-1).mean()
        )

    for model in models:
        model.loss_function = every_position
    with pytest.warns(UserWarning, match="liger_lightning") as caught:
        assert_trains_alike(*models, batch())
    assert any("needs full logits for aten.logsumexp" in str(warning.message) for warning in caught)


@pytest.mark.filterwarnings("error:liger_lightning")
@pytest.mark.parametrize("adapters_first", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head", "q_proj"], "r": 3},
        {"target_modules": ["lm_head"], "lora_dropout": 0.5},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
    ids=["lora", "dropout", "saved"],
)
def test_an_adapted_head_gets_its_gradient_with_no_full_logits(settings, adapters_first):
    peft = pytest.importorskip("peft")
    config, inputs = peft.LoraConfig(init_lora_weights=False, **settings), batch()
    if adapters_first:
        reference, fused = pair(peft.get_peft_model(tiny(), config))
        assert fused.report.fused["loss"] == 1
    else:
        reference, fused = (peft.get_peft_model(model, config) for model in pair(tiny()))
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter *= 1.5 if parameter.requires_grad else 1
    fused.load_state_dict(reference.state_dict())

    def seeded(model):
        torch.manual_seed(1)
        return model(**inputs).loss

    with full_logits(VOCABULARY, inputs["labels"].numel()) as built:
        ours = loss_and_gradients(fused, seeded)
    assert not built
    assert_same(ours, loss_and_gradients(reference, seeded))
    with reference.disable_adapter(), fused.disable_adapter():
        torch.testing.assert_close(seeded(fused), seeded(reference))


def test_a_head_with_an_adapter_that_we_do_not_know_is_called_as_it_is():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False, use_dora=True)
    reference, fused = pair(peft.get_peft_model(tiny(), config))
    assert "other than one plain LoRA" in str(fused.report)
    with pytest.warns(UserWarning, match="the loss is not fused"):
        assert_trains_alike(reference, fused, batch())


@pytest.mark.parametrize("sliced_first", [False, True])
def test_logits_that_are_scaled_in_place(sliced_first):
    def scaling_loss(logits, labels, **_):
        rows = logits[:, :-1] if sliced_first else logits
        logits *= 0.5
        rows = rows if sliced_first else logits[:, :-1]
        return torch.nn.functional.cross_entropy(rows.flatten(0, 1), labels[:, 1:].flatten())

    (reference, fused), inputs = pair(tiny()), batch((6, 6))
    reference.loss_function = fused.loss_function = scaling_loss
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_trains_alike(reference, fused, inputs)
    assert any("needs full logits" in str(warning.message) for warning in caught) == sliced_first
    torch.testing.assert_close(fused(**inputs).logits, reference(**inputs).logits)


@pytest.mark.gpu
def test_evaluation_needs_no_more_memory_than_training():
    model = tiny(vocab_size=128_256, hidden_size=256).bfloat16()
    apply(model)
    tokens = torch.randint(128_256, (4, 2048), device=DEVICE)
    peaks = []
    for training in (True, False):
        gradients(model)
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        with torch.set_grad_enabled(training):
            loss = model.train(training)(input_ids=tokens, labels=tokens).loss
        if training:
            loss.backward()
        peaks.append(torch.cuda.max_memory_allocated() - start)
    assert peaks[1] <= peaks[0] < tokens.numel() * 128_256 * 2
