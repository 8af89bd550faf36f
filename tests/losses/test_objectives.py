"""Each objective and its gradients, against its paper's formula in float64."""

import math

import pytest
import torch

from liger_lightning import losses
from liger_lightning.ops import _chunked_head
from tests.accuracy import BACKENDS, DEVICE, DTYPES
from tests.losses import papers
from tests.ops.compare import check, randn

CLASSES, WIDTH = 37, 16
PAIRED = ["sigmoid", "ipo", "hinge", "simpo", "cpo", "orpo"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(_chunked_head, "CHUNK_ROWS", 16)


def answer_targets(lengths=(3, 6, 8, 1), prompt=2):
    column, ends = torch.arange(prompt + max(lengths)), prompt + torch.tensor(lengths)[:, None]
    tokens = torch.randint(CLASSES, (len(lengths), len(column)))
    return tokens.masked_fill((column < prompt) | (column >= ends), -100).to(DEVICE)


def linear(target, dtype=torch.float32):
    return randn(*target.shape, WIDTH, dtype=dtype), randn(CLASSES, WIDTH, dtype=dtype, scale=0.3)


def paired(name, logprobs, mask, reference, beta):
    if name in ("sigmoid", "ipo", "hinge"):
        return losses.dpo(logprobs, mask, reference, beta=beta, loss_type=name)
    return getattr(losses, name)(logprobs, mask, beta=beta)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [*PAIRED, "kto"])
def test_preference_losses(name, dtype, backend):
    # Many answers, since one pair's rounding is luck.
    target, desirable = answer_targets((2, 3, 1, 2) * 6), torch.arange(24, device=DEVICE) % 3 == 0
    mask, reference = target != -100, -3 - randn(*target.shape).abs()

    def ours(hidden, weight):
        logprobs = losses.token_logprobs(hidden, weight, target, backend=backend)
        if name == "kto":
            return losses.kto(logprobs, mask, reference, desirable, 0.4, beta=0.3, undesirable_weight=2).loss
        return paired(name, logprobs, mask, reference, 0.3).loss

    def plain(hidden, weight):
        policy = papers.answers(papers.logits_of(hidden, weight), target)
        theirs = [row[on].to(policy[0]) for row, on in zip(reference, mask, strict=True)]
        if name == "kto":
            return papers.kto(policy, theirs, desirable, 0.4, 0.3, (1, 2))
        return papers.preference(name, policy, theirs, 0.3)

    check(ours, plain, *linear(target, dtype))


def test_values_worked_out_on_paper():
    """Answers of 2 and 5 tokens after a prompt of 3. Each of their tokens has probability 1/2 and 1/4."""
    mask = torch.tensor([[0, 0, 0, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1, 1, 1]]).bool()
    logprobs, ln2 = torch.tensor([[0.5], [0.25]]).log().expand(2, 8), math.log(2)
    reference = torch.tensor([-4 * ln2, -5 * ln2])  # So the log-ratios are 2 ln 2 and -5 ln 2.
    expected = {
        "sigmoid": math.log(1 + 2**-7),
        "ipo": (2 * ln2 - 0.5) ** 2,
        "hinge": 0,
        "simpo": math.log(1 + math.exp(0.5) / 2),
        "cpo": math.log(1 + 2**-8) + ln2,
        "orpo": math.log(1 + 1 / 3) + ln2,
    }
    for name, value in expected.items():
        assert paired(name, logprobs, mask, reference, 1.0).loss.item() == pytest.approx(value, abs=1e-6), (
            name
        )
    terms = {name: x.item() for name, x in losses.dpo(logprobs, mask, reference, beta=1.0).terms.items()}
    assert terms == pytest.approx(
        {"chosen_reward": 2 * ln2, "rejected_reward": -5 * ln2, "margin": 7 * ln2, "accuracy": 1}
    )
    assert losses.dpo(logprobs, mask, logprobs).loss.item() == pytest.approx(ln2)
    judged = losses.kto(logprobs, mask, reference, torch.tensor([True, False]), -3.0, beta=1.0)
    assert judged.loss.item() == pytest.approx((1 / 5 + 1 / 33) / 2)


def test_orpo_is_finite_for_a_certain_answer():
    logprobs = torch.tensor([[0.0, 0.0], [-1.0, -2.0]], requires_grad=True)
    loss = losses.orpo(logprobs, torch.ones(2, 2, dtype=torch.bool)).loss
    assert loss.isfinite() and torch.autograd.grad(loss, logprobs)[0].isfinite().all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("kind", "temperature", "stored"),
    [("forward_kl", 1, False), ("reverse_kl", 2, False), ("forward_kl", 2, True), ("jsd", 1, True)],
)
def test_distill(kind, temperature, stored, dtype, backend):
    target = answer_targets()
    teacher = linear(target, dtype)
    top = papers.logits_of(*teacher).topk(5)

    def ours(hidden, weight):
        theirs = losses.TopK(*top) if stored else teacher
        settings = {"lm_loss_weight": 0.3, "kind": kind, "temperature": temperature, "backend": backend}
        return losses.distill(hidden, weight, target, theirs, **settings).loss

    def plain(hidden, weight):
        logits, theirs = papers.logits_of(hidden, weight), papers.logits_of(*(x.to(hidden) for x in teacher))
        if stored:  # As good as probability 0, and safe in a logarithm.
            theirs = torch.full_like(theirs, -60 * temperature).scatter(2, top.indices, top.values.to(theirs))
        soft = papers.divergence(logits, theirs, kind, temperature)[target != -100].mean()
        return -0.3 * torch.cat(papers.answers(logits, target)).mean() + 0.7 * temperature**2 * soft

    check(ours, plain, *linear(target, dtype))


def test_a_stored_id_that_is_named_twice_gets_both_probabilities():
    stored = losses.TopK(torch.tensor([[0.0, 0.0, 0.0, -math.inf]]), torch.tensor([[1, 1, 2, 0]]))
    outcome = losses.distill(torch.zeros(1, 4), torch.zeros(3, 4), torch.tensor([0]), stored)
    assert outcome.terms["divergence"].item() == pytest.approx(2 / 3 * math.log(2))
    assert outcome.terms["lm_loss"].item() == pytest.approx(math.log(3))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_medusa(dtype, backend):
    target = answer_targets(prompt=1)

    def ours(*tensors):
        return losses.medusa(tensors[::2], tensors[1::2], target, decay=0.7, backend=backend).loss

    def plain(*tensors):
        return papers.medusa(map(papers.logits_of, tensors[::2], tensors[1::2]), target, 0.7)

    check(ours, plain, *linear(target, dtype), *linear(target, dtype), *linear(target, dtype))


def test_medusa_reports_each_heads_loss_and_accuracy():
    target, weight = torch.tensor([[0, 1, 2, 2, -100]]), 9 * torch.eye(3)
    always_two = torch.tensor([0.0, 0.0, 1.0]).expand(1, 5, 3)
    outcome = losses.medusa([always_two] * 6, [weight] * 6, target)
    assert [outcome.counts[f"head_{k}_loss"] for k in (1, 2, 6)] == [3, 2, 0]
    assert [outcome.terms[f"head_{k}_accuracy"] for k in (1, 2, 6)] == pytest.approx([2 / 3, 1, 0])
    assert outcome.terms["head_1_loss"].item() == pytest.approx(3, abs=1e-3)


def test_bad_input_is_named():
    logprobs, mask = torch.zeros(3, 4), torch.ones(3, 4, dtype=torch.bool)
    stored = losses.TopK(torch.zeros(3, 2), torch.zeros(3, 2).long())
    for call, words in (
        (lambda: losses.simpo(logprobs, mask), "as many rejected"),
        (lambda: losses.simpo(logprobs.sum(1), mask), r"\(answers, length\)"),
        (lambda: losses.simpo(logprobs, mask.long()), "booleans"),
        (lambda: losses.dpo(logprobs, mask, logprobs, beta=0), "beta=0"),
        (lambda: losses.dpo(logprobs, mask, logprobs, loss_type="kto"), "'hinge'"),
        (lambda: losses.kto(logprobs, mask, logprobs, torch.ones(3), 0.0), "one boolean a row"),
        (
            lambda: losses.distill(logprobs, logprobs, stored.indices[:, 0], stored, kind="reverse_kl"),
            "infinite",
        ),
        (lambda: losses.medusa([logprobs], [], mask.long()), "one each"),
    ):
        with pytest.raises((ValueError, TypeError), match=words):
            call()
