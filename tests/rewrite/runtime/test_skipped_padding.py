"""Whatever reads an output at pad positions gets the original's values and gradients, or an error."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from liger_lightning import apply
from tests.accuracy import DEVICE
from tests.block.test_block import with_lora
from tests.models import BEFORE_5, VOCABULARY, assert_same, assert_trains_alike, batch, pair, tiny
from tests.rewrite.modules.test_experts import mixture
from tests.rewrite.runtime.test_unpadding import packed, random_batch

pytestmark = pytest.mark.filterwarnings("ignore:liger_lightning")


def with_a_z_loss(inputs):
    def loss(model):
        output = model(**inputs)
        return output.loss + 0.1 * output.logits.logsumexp(-1).square().mean()

    return loss


@pytest.mark.parametrize(
    "options", [{}, {"unpad": False}, {"loss": False}, {"keep_logits": True}, {"recompute": "full"}], ids=str
)
@pytest.mark.parametrize("family", ["llama", "mpt"])
def test_a_z_loss_is_right_from_the_first_step(family, options):
    model = tiny(family)
    for seed in range(3):
        reference, fused = pair(model, **options)
        for _ in range(2):
            assert_trains_alike(reference, fused, with_a_z_loss(random_batch(seed)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.softmax(-1),
        lambda x: x.float()[:, -1],
        lambda x: torch.tensor(x.tolist()),
        lambda x: copy.deepcopy(x),
        lambda x: F.cross_entropy(x.flatten(0, 1), torch.ones(36, dtype=torch.long, device=DEVICE)),
    ],
)
def test_an_evaluation_reads_the_originals(read, mode):
    (reference, fused), inputs = pair(tiny().eval()), batch(side="left")
    with mode():
        ours, theirs = (read(model(**inputs).logits) for model in (fused, reference))
    assert_same({"read": ours}, {"read": theirs})


def test_the_usual_step_and_a_second_loss_on_real_tokens_run_no_padding():
    fused = pair(tiny())[1]

    def step(inputs):
        output = fused(**inputs)
        rows, labels = output.logits.flatten(0, 1), inputs["labels"].roll(-1, 1).flatten()
        (output.loss + F.cross_entropy(rows, labels, label_smoothing=0.1)).backward()

    calls = []
    fused.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    step(batch())
    assert len(calls) == 1 and fused.report.ran["unpad"] == 1


def test_a_masked_loss_goes_on_skipping_and_an_unmasked_one_stops():
    (reference, fused), inputs = pair(tiny()), batch()

    def masked(model):
        return (model(**inputs).logits.logsumexp(-1) * inputs["attention_mask"]).sum()

    for loss, is_unpadded in ((masked, True), (with_a_z_loss(inputs), False)):
        for _ in range(2):
            assert_trains_alike(reference, fused, loss)
        assert ("unpad" in fused.report.ran) == is_unpadded


def test_the_pad_positions_are_those_of_the_forwards_own_adapters_and_precision():
    (reference, fused), inputs = pair(with_lora(tiny())), batch()
    logits = []
    for model in (fused, reference):
        with torch.no_grad(), model.disable_adapter():
            output = model(**inputs)
        with torch.autocast(DEVICE, torch.bfloat16):
            logits.append({"logits": output.logits.tanh()})
    assert_same(*logits)


def test_a_metric_under_inference_mode_reads_a_training_forwards_logits():
    (reference, fused), inputs = pair(tiny()), batch()
    outputs = [model(**inputs) for model in (fused, reference)]
    with torch.inference_mode():
        assert_same(*({"metric": output.logits[:, :-1].logsumexp(-1)} for output in outputs))


def test_reading_them_leaves_the_random_state_alone():
    fused = pair(with_lora(tiny(), lora_dropout=0.5))[1]
    output, state = fused(**batch()), torch.get_rng_state()
    output.logits.sum().backward()
    assert torch.equal(state, torch.get_rng_state())


def test_embeddings_that_were_passed_in_get_their_gradient():
    (reference, fused), inputs, grads = pair(tiny()), batch(), []
    start = reference.get_input_embeddings()(inputs.pop("input_ids")).detach()
    for model in (fused, reference):
        leaf = start.clone().requires_grad_()
        loss = with_a_z_loss(inputs | {"inputs_embeds": leaf * 2})(model)
        grads.append({"embeddings": torch.autograd.grad(loss, leaf)[0]})
        assert all(weight.grad is None for weight in model.parameters())
    assert_same(*grads)


@pytest.mark.skipif(BEFORE_5, reason="each expert was an MLP of its own")
def test_router_logits():
    inputs = batch() | {"output_router_logits": True}

    def loss(model):
        output = model(**inputs)
        return output.loss + sum(x.logsumexp(-1).square().mean() for x in output.router_logits)

    assert_trains_alike(*pair(mixture("qwen3_moe")), loss)


def test_padding_after_packed_examples_goes_with_the_last():
    reference, fused = pair(tiny().eval())
    examples = [torch.randint(VOCABULARY, (length,)) for length in (6, 5)]
    with torch.no_grad():
        ours = fused(**packed(examples, 3)).logits[:, 6:]
        assert_same({"logits": ours}, {"logits": reference(**packed(examples[1:], 3)).logits})


@pytest.mark.parametrize("change", ["optimizer", "in place", "data", "input"])
def test_a_read_after_the_weights_or_inputs_changed_is_an_error(change):
    fused, inputs = pair(with_lora(tiny()))[1], batch()
    output = fused(**inputs)
    output.loss.backward()
    trained = [x for x in fused.parameters() if x.requires_grad]
    if change == "optimizer":
        torch.optim.AdamW(trained[:1], fused=True).step()
    elif change == "input":
        inputs["input_ids"].fill_(3)
    else:
        for weight in trained:
            (weight.data if change == "data" else weight.detach()).add_(1)
    with pytest.raises(RuntimeError, match=r"have changed since the forward.*keep_logits=True"):
        output.logits.sum()


def test_a_change_that_leaves_no_mark_shows_in_the_real_tokens():
    fused = pair(tiny())[1]
    output = fused(**batch())
    fused.get_input_embeddings().weight.data.add_(1)
    with pytest.raises(RuntimeError, match="have changed since the forward"):
        output.logits.sum()


def test_labels_may_be_edited_and_hooks_added_before_the_first_read():
    reference, fused = pair(tiny())
    inputs, seen = batch(), []
    expected, output = reference(**inputs).logits, fused(**inputs)
    inputs["labels"].clamp_(min=0)
    fused.model.layers[0].register_forward_hook(lambda *_: seen.append(1))
    assert_same({"logits": output.logits + 0}, {"logits": expected})
    assert not seen
    fused(**inputs)
    assert seen == [1]


def test_a_hook_on_a_weight_sees_its_whole_gradient_once():
    (reference, fused), seen = pair(tiny()), []
    for model in (reference, fused):
        model.model.layers[0].mlp.up_proj.weight.register_hook(lambda grad: seen.append(1) or grad.tanh())
    assert_trains_alike(reference, fused, with_a_z_loss(batch()))
    assert seen == [1, 1]


def test_a_layer_that_is_unfrozen_after_the_forward_gets_no_gradient():
    fused = pair(tiny())[1]
    fused.model.layers[0].requires_grad_(False)
    loss = with_a_z_loss(batch())(fused)
    fused.requires_grad_(True)
    loss.backward()
    assert all(weight.grad is None for weight in fused.model.layers[0].parameters())


def test_a_checkpoint_round_the_whole_model():
    inputs = batch()

    def loss(model):
        return with_a_z_loss(inputs)(lambda **given: checkpoint(model, **given, use_reentrant=False))

    assert_trains_alike(*pair(tiny()), loss)


def test_logits_that_are_set_aside_before_the_step_stay_right():
    (reference, fused), inputs = pair(tiny()), batch()
    output = fused(**inputs)
    kept = output.logits.detach()
    output.loss.backward()
    torch.optim.SGD(fused.parameters(), 1.0).step()
    torch.save(kept, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert_same({"logits": loaded}, {"logits": reference(**inputs).logits.detach()})


def test_ddp_gets_the_whole_gradient():
    (reference, fused), inputs = pair(tiny()), batch()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = DistributedDataParallel(fused, find_unused_parameters=True)
        for _ in range(2):
            assert_trains_alike(
                reference, fused, lambda x: with_a_z_loss(inputs)(wrapped if x is fused else x)
            )
    finally:
        torch.distributed.destroy_process_group()


def test_an_output_holds_no_cycle():
    model = tiny()
    apply(model)
    gc.disable()
    try:
        output = model(**batch())
        output.logits.sum().backward()
        alive = weakref.ref(model)
        del model, output
        assert alive() is None
    finally:
        gc.enable()
