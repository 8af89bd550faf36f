"""Tokens follow the distribution that transformers' own warpers give."""

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from liger_lightning.generation.sampling import Sampling
from tests.accuracy import BACKENDS, DEVICE, DTYPES
from tests.generation.support import seeded


def chi_square_tail(counts, chances):
    """The chance of so poor a fit. Tokens that are expected under five times count as one."""
    expected = chances * counts.sum()
    rare = expected < 5
    counts, expected = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (counts.double(), expected))
    counts, expected = counts[expected > 0], expected[expected > 0]
    statistic = ((counts - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(statistic.new_tensor((len(counts) - 1) / 2), statistic / 2).item()


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k"), [(1, 1, 0), (0.6, 1, 0), (1.5, 1, 20), (1, 0.8, 0), (0.8, 0.9, 12)]
)
def test_the_distribution(temperature, top_p, top_k):
    rows, logits = 8000, (2 * torch.randn(1, 1100)).to(DEVICE)
    scores = TemperatureLogitsWarper(float(temperature))(None, logits.double())
    whole = scores.log_softmax(1)[0]
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    chances = TopPLogitsWarper(top_p)(None, scores).softmax(1)[0]
    sampling = Sampling(temperature, top_p, top_k)
    draws = sampling.draw(rows, 1, seeded())[:, 0].to(DEVICE)
    tokens, logprobs = sampling.choose(logits.expand(rows, -1), draws)
    counts = tokens.bincount(minlength=1100)
    assert not counts[chances == 0].any()
    assert chi_square_tail(counts, chances) > 1e-3
    assert chi_square_tail(counts, chances**1.1 / (chances**1.1).sum()) < 1e-3, "the test has no power"
    torch.testing.assert_close(logprobs.double(), whole[tokens], atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("words", "temperature"), [(5000, 0.7), (97, 1), (700, 1e-30)])
def test_the_kernels_draw_what_float64_does(dtype, words, temperature, launches):
    logits = (2 * torch.randn(12, words + 3, generator=seeded())).to(DEVICE, dtype)[:, 3:]
    sampling = Sampling(temperature, 1, 0)
    draws = sampling.draw(12, 2, seeded()).to(DEVICE)[:, 1]
    tokens, logprobs = sampling.choose(logits, draws, "triton")
    assert launches == ["_weigh_runs_kernel", "_draw_token_kernel"]
    assert torch.equal(tokens, sampling.choose(logits.double(), draws)[0])
    expected = (logits.double() / temperature).log_softmax(1).gather(1, tokens[:, None])[:, 0]
    torch.testing.assert_close(logprobs.double(), expected, atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_kernels_show_logits_that_are_not_finite():
    logits = torch.randn(4, 700, device=DEVICE)
    logits[0, 650], logits[1, 3], logits[2], logits[3] = torch.nan, torch.inf, -torch.inf, torch.nan
    tokens, logprobs = Sampling(1, 1, 0).choose(logits, torch.rand(4, 2, device=DEVICE).double(), "triton")
    assert not logprobs.isfinite().any() and ((tokens >= 0) & (tokens < 700)).all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("draw", [0.0, 1 - 2**-53])
def test_the_furthest_draws_take_no_impossible_token(draw, backend):
    logits = torch.full((1, 1500), -torch.inf, device=DEVICE)
    logits[0, [600, 700, 900]] = torch.randn(3, device=DEVICE)
    tokens, _ = Sampling(1, 1, 0).choose(logits, logits.new_full((1, 2), draw, dtype=torch.float64), backend)
    assert tokens.item() == (900 if draw else 600)


@pytest.mark.parametrize(
    "sampling", [Sampling(0, 1, 0), Sampling(1, 0, 0), Sampling(1, 1, 1), Sampling(1e-30, 1, 0)]
)
def test_limits_are_greedy(sampling):
    logits = torch.randn(9, 700)
    tokens, logprobs = sampling.choose(logits, sampling.draw(9, 1, None)[:, 0])
    assert torch.equal(tokens, logits.argmax(1)) and logprobs.isfinite().all()
