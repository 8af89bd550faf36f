"""The policy loss on values worked out on paper. tests/hf/test_trl.py compares it with TRL's."""

import math

import pytest
import torch

from liger_lightning import losses

MASK = torch.tensor([[True, True, True], [True, False, False]])
ADVANTAGES = torch.tensor([2.0, -1.0])


def scores(*rows):
    return torch.tensor(rows, dtype=torch.float64).log().requires_grad_()


@pytest.mark.parametrize(
    "settings, expected",
    [
        # The ratios are 1.5 (clipped to 1.2), 1 and 0.5 in the first answer, and 0.5 (to 0.8) in the second.
        ({}, (-5.4 + 0.8) / 4),
        ({"num_items_in_batch": 10}, (-5.4 + 0.8) / 10),
        ({"loss_type": "grpo"}, (-5.4 / 3 + 0.8) / 2),
        ({"loss_type": "dr_grpo", "max_completion_length": 8}, (-5.4 + 0.8) / 16),
        ({"epsilon": 1.0, "epsilon_high": 0.4}, (-5.8 + 0.5) / 4),
        ({"importance_sampling_level": "sequence"}, (-6 * 0.75 ** (1 / 3) + 0.8) / 4),
    ],
)
def test_each_way_to_clip_and_normalise(settings, expected):
    now, old = scores([0.3, 0.2, 0.1], [0.1, 1, 1]), scores([0.2] * 3, [0.2] * 3)
    assert losses.grpo(now, MASK, ADVANTAGES, old, **settings).loss.item() == pytest.approx(expected)


def test_on_policy_the_gradient_is_the_advantage_and_the_reference_is_only_reported():
    now, reference = scores([0.2] * 3, [0.2] * 3), scores([0.4] * 3, [0.4] * 3)
    outcome = losses.grpo(now, MASK, ADVANTAGES, reference_logprobs=reference)
    outcome.loss.backward()
    assert now.grad.tolist() == [[-0.5] * 3, [0.25, 0, 0]] and reference.grad is None
    assert outcome.terms["kl"].item() == pytest.approx(1 - math.log(2))
    assert (outcome.terms["clip_ratio"], outcome.counts["kl"]) == (0, 4)


@pytest.mark.parametrize("level, clipped", [("token", 0.75), ("sequence", 0.5)])
def test_padding_and_a_huge_clipped_ratio_leave_the_gradient_finite(level, clipped):
    now = torch.tensor([[-1.0, -1, -1], [-1, math.nan, -math.inf]], requires_grad=True)
    old = torch.tensor([[-900.0] * 3, [-1, -math.inf, math.nan]])
    outcome = losses.grpo(now, MASK, ADVANTAGES, old, importance_sampling_level=level)
    outcome.loss.backward()
    assert now.grad.tolist() == [[0] * 3, [0.25, 0, 0]]
    assert outcome.terms["clip_ratio"] == clipped


@pytest.mark.parametrize(
    "change, message",
    [
        ({"advantages": torch.ones(2, 1)}, "one value for each answer"),
        ({"old_logprobs": torch.ones(2)}, "old_logprobs has shape"),
        ({"beta": 0.1}, "Give reference_logprobs"),
        ({"beta": -1}, "out of range"),
        ({"epsilon_high": 0}, "out of range"),
        ({"loss_type": "ppo"}, "is unknown"),
        ({"importance_sampling_level": "row"}, "is unknown"),
        ({"loss_type": "dr_grpo"}, "Give max_completion_length"),
        ({"max_completion_length": 4}, "with no other"),
        ({"loss_type": "grpo", "num_items_in_batch": 4}, "Leave it out"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        losses.grpo(torch.zeros(2, 3), MASK, **{"advantages": ADVANTAGES} | change)
