"""Where the model cannot run again, real tokens can be read in the usual ways, and pad positions cannot."""

import random

import pytest
import torch
import torch.nn.functional as F

from liger_lightning.rewrite.runtime.partly_known import PartlyKnown
from tests.models import assert_same, assert_trains_alike, batch, pair, tiny

pytestmark = pytest.mark.filterwarnings("ignore:liger_lightning")


def hooked():
    """A hook must not run twice, so it stands here for sharding too."""
    reference, fused = pair(tiny())
    fused.calls = []
    fused.get_input_embeddings().register_forward_hook(lambda *_: fused.calls.append(1))
    return reference, fused


def accuracy(logits, mask, labels):
    return ((logits[:, :-1].argmax(-1) == labels[:, 1:]).sum() / mask.sum()) + 0 * logits[mask].sum()


def by_token(logits, mask, labels):
    losses = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none", label_smoothing=0.1)
    return losses.square().sum()


def picked(logits, mask, labels):
    scores = logits.float().log_softmax(-1).gather(-1, labels.clamp_min(0)[..., None]).squeeze(-1)
    scores *= mask
    return scores.sum(1).mean()


def zeroed(logits, mask, labels):
    scores = logits.logsumexp(-1).clone()
    scores[~mask] = 0
    return scores.sum()


READS_OF_REAL_TOKENS = [
    zeroed,
    lambda logits, mask, labels: (
        F.cross_entropy(logits.mT, labels.abs() % 9, reduction="none") * mask
    ).sum(),
    lambda logits, mask, labels: F.mse_loss(logits, logits.detach().cos(), reduction="none")[mask].mean(),
    lambda logits, mask, labels: torch.einsum("btv,btv->bt", logits, F.logsigmoid(logits))[mask].mean(),
    lambda logits, mask, labels: F.pad(logits.gather(-1, logits.topk(2).indices), (0, 1), value=3)[
        mask
    ].sum(),
    accuracy,
    by_token,
    picked,
    lambda logits, mask, labels: (logits.logsumexp(-1).square() * mask).sum(),
    lambda logits, mask, labels: logits.softmax(-1)[mask].square().sum(),
    lambda logits, mask, labels: logits.masked_fill(~mask[..., None], 0).square().mean(),
    lambda logits, mask, labels: torch.where(mask, logits.topk(3).values.mean(-1), 0).sum(),
    lambda logits, mask, labels: torch.cat([logits[0], logits[1, :7]]).square().mean(),
]


@pytest.mark.parametrize("read", READS_OF_REAL_TOKENS)
def test_real_tokens_can_be_read(read):
    (reference, fused), inputs = hooked(), batch()
    mask, labels = inputs["attention_mask"].bool(), inputs["labels"]

    def loss(model):
        output = model(**inputs)
        return output.loss + read(output.logits, mask, labels)

    assert_trains_alike(reference, fused, loss)
    assert fused.calls == [1] and fused.report.ran["unpad"] == 1


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.logsumexp(-1).mean(),
        lambda x: x.argmax(-1).tolist(),
        lambda x: x.detach().cpu().numpy(),
        lambda x: x[1, -1, 0],
        lambda x: x.cumsum(1)[:, 0].sum(),
        lambda x: (x @ x.mT)[1, 0].sum(),
        lambda x: (x * torch.zeros((), device=x.device, requires_grad=True)).sum(),
        lambda x: x[..., :1].squeeze_(-1),
        lambda x: torch.zeros_like(x).add_(x),
        lambda x: x.backward(torch.ones_like(x)),
    ],
)
def test_pad_positions_cannot(read):
    logits = hooked()[1](**batch()).logits
    with pytest.raises(RuntimeError, match=r"a hook on the model would run twice.*keep_logits=True"):
        read(logits)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_evaluation_keeps_its_padding(mode):
    (reference, fused), inputs = hooked(), batch()
    with mode():
        assert_same({"logits": fused(**inputs).logits + 0}, {"logits": reference(**inputs).logits})
    assert fused.calls == [1]


def test_no_chain_of_operators_lets_an_unknown_value_through():
    steps = [
        lambda x, known: x * known,
        lambda x, known: x + x.flip(0),
        lambda x, known: x.T,
        lambda x, known: x @ known.float(),
        lambda x, known: x.index_put((known,), torch.tensor(2.0)),
        lambda x, known: x.flip(1).gather(1, x.argsort(1)),
        lambda x, known: x.roll(1, 1),
        lambda x, known: x.softmax(0),
        lambda x, known: x.masked_fill(known, 1),
        lambda x, known: torch.where(known, x, x.T),
        lambda x, known: x.sort(1).values,
        lambda x, known: x.reshape(2, 8).flip(1).view(4, 4),
        lambda x, known: x - x.amax(1, keepdim=True),
    ]
    draw = random.Random(0)
    for _ in range(200):
        values, unknown = torch.randn(4, 4), torch.rand(4, 4) < 0.2
        ours, truth = PartlyKnown.of(values, unknown, ""), torch.where(unknown, torch.randn(4, 4), values)
        for step in draw.choices(steps, k=3):
            known = torch.rand(4, 4) < 0.5
            ours, truth = step(ours, known), step(truth, known)
        is_known = ~ours.unknown if isinstance(ours, PartlyKnown) else torch.ones_like(unknown)
        assert torch.equal(ours[is_known], truth[is_known])
