"""An embedding that is tied to the head adds its rows into the head's gradient."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from liger_lightning.ops._tied_embedding import embed_tied
from tests.accuracy import DEVICE, assert_accurate
from tests.models import assert_trains_alike, batch, loss_and_gradients, pair, tiny

CLASSES = 1000


def tied(family="llama", **settings):
    return tiny(family, vocab_size=CLASSES, tie_word_embeddings=True, **settings)


class DenseGradients(TorchDispatchMode):
    """Counts the embedding gradients that are as large as the weight."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten.embedding_dense_backward.default and args[2] == CLASSES
        return func(*args, **(kwargs or {}))


def dense_gradients(model, inputs):
    loss = model(**inputs).loss
    with DenseGradients() as seen:
        loss.backward()
    model.zero_grad()
    return seen.count


@pytest.mark.parametrize("seed", range(12))
def test_any_ids_and_padding_give_the_sum_of_both_gradients(seed):
    draw = random.Random(seed)
    shape = draw.choice([(0,), (1, 1), (3, 7), (2, 90), (4, 200)])
    ids = torch.randint(draw.choice([2, 30, CLASSES]), shape, device=DEVICE)
    ids, padding = ids.to(draw.choice([torch.int32, torch.int64])), draw.choice([None, 0, 1, 1 - CLASSES])
    weight = torch.randn(CLASSES, 5, dtype=torch.float64, device=DEVICE, requires_grad=True)

    def gradient(rows, head):
        return torch.autograd.grad(rows.sin().sum() + head.cos().sum(), weight)[0]

    expected = gradient(F.embedding(ids, weight, padding), weight)
    torch.testing.assert_close(gradient(*embed_tied(ids, weight, padding)), expected)


@pytest.mark.parametrize("family", ["llama", "gemma", "gpt2", "mpt"])
def test_a_tied_model_trains_alike_with_no_second_gradient(family):
    settings = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0} if family == "gpt2" else {}
    (reference, fused), inputs = pair(tied(family, pad_token_id=5, **settings)), batch()
    inputs["input_ids"][:, 3], inputs["input_ids"][:, 4:6] = 5, 9
    assert_trains_alike(reference, fused, inputs)
    assert (dense_gradients(reference, inputs), dense_gradients(fused, inputs)) == (1, 0)


def test_a_token_that_fills_the_batch_is_summed_accurately_in_bf16():
    reference, fused = pair(tied().bfloat16())
    inputs = batch((100, 100, 100))
    inputs["input_ids"][:, 10:] = 7
    truth = loss_and_gradients(copy.deepcopy(reference).double(), inputs)
    plain, ours, name = (
        *(loss_and_gradients(m, inputs) for m in (reference, fused)),
        "model.embed_tokens.weight",
    )
    assert_accurate(ours[name], plain[name], truth[name], name, torch.bfloat16)
    assert dense_gradients(fused, inputs) == 0


def with_logits_too(model, inputs):
    output = model(**inputs)
    return output.loss + output.logits[:, :5].square().mean()


def logits_alone(model, inputs):
    return model(**inputs).logits[:, :5].square().mean()


def twice_through_one_graph(model, inputs):
    loss = model(**inputs).loss
    (3 * loss).backward(retain_graph=True)
    return loss


def two_forwards(model, inputs):
    return model(**inputs).loss - 0.3 * model(**{name: x[1:] for name, x in inputs.items()}).loss


def from_embeddings(model, inputs):
    rest = {name: x for name, x in inputs.items() if name != "input_ids"}
    return model(inputs_embeds=model.get_input_embeddings()(inputs["input_ids"]), **rest).loss


def with_the_embedding_checkpointed(model, inputs):
    embedding = model.get_input_embeddings()
    forward = embedding.forward
    embedding.forward = lambda ids: checkpoint(lambda ids: forward(ids).sin(), ids, use_reentrant=False)
    return model(**inputs).loss


def with_the_rows_detached(model, inputs):
    model.get_input_embeddings().register_forward_hook(lambda module, args, rows: rows.detach())
    return model(**inputs).loss


def scaled_by_frequency(model, inputs):
    model.get_input_embeddings().scale_grad_by_freq = True
    return model(**inputs | {"input_ids": inputs["input_ids"] % 5}).loss


def untied_later(model, inputs):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach() * 2)
    return model(**inputs).loss


@pytest.mark.parametrize(
    "use",
    [
        *(with_logits_too, logits_alone, twice_through_one_graph, two_forwards, from_embeddings),
        *(with_the_embedding_checkpointed, with_the_rows_detached, scaled_by_frequency, untied_later),
    ],
)
def test_other_uses_of_a_tied_model(use):
    inputs = batch()
    assert_trains_alike(*pair(tied()), lambda model: use(model, inputs))
