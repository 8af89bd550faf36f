"""Prompts, and a judge of replies that knows only the model's plain forward."""

import torch
from torch.nn.utils.rnn import pad_sequence

from tests.accuracy import DEVICE
from tests.models import VOCABULARY


def prompts_of(*lengths, seed=0):
    draw = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCABULARY, (length,), generator=draw).to(DEVICE) for length in lengths]


def padded(prompts, side="left"):
    """The padding is no token at all, so code that reads it fails."""
    masks = [torch.ones_like(prompt) for prompt in prompts]
    return pad_sequence(prompts, True, -1, side), pad_sequence(masks, True, 0, side)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@torch.no_grad()
def assert_from(reference, prompts, result, temperature=1.0, tolerance=1e-4):
    """Each reply has the log-probabilities of a forward on it alone, and a greedy one the best tokens."""
    group = len(result.tokens) // len(prompts)
    reference.eval()
    for row, (tokens, mask, logprobs) in enumerate(zip(*result, strict=True)):
        prompt, reply = prompts[row // group], tokens[mask]
        assert (
            len(reply) and mask[: len(reply)].all() and not tokens[~mask].any() and not logprobs[~mask].any()
        )
        logits = reference(input_ids=torch.cat([prompt, reply[:-1]])[None]).logits[0, len(prompt) - 1 :]
        expected = (logits.double() / (temperature or 1)).log_softmax(1).gather(1, reply[:, None])[:, 0]
        torch.testing.assert_close(logprobs[mask].double(), expected, atol=tolerance, rtol=0)
        assert temperature or torch.equal(logits.argmax(1), reply)
