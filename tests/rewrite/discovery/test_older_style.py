"""Models that come as remote code, in an older style: other names, positions in RoPE, and an inline loss."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.accuracy import DEVICE
from tests.models import VOCABULARY, assert_trains_alike, batch, pair
from tests.peaks import full_logits

WIDTH, HEADS = 32, 4


class Scale(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.floor = nn.Parameter(torch.rand(width) + 0.5), 1e-5

    def forward(self, x):
        return self.weight * (x.float() / (x.float().square().mean(-1, True) + self.floor).sqrt()).to(x.dtype)


def turn(q, k, cos, sin, position_ids):
    cos, sin = cos[position_ids][:, None], sin[position_ids][:, None]
    return [x * cos + torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1) * sin for x in (q, k)]


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("angles", torch.rand(64, WIDTH // HEADS))

    def forward(self, x, attention_mask, position_ids):
        q, k, v = self.into(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        q, k = turn(q, k, self.angles.cos(), self.angles.sin(), position_ids)
        return self.out(F.scaled_dot_product_attention(q, k, v, attention_mask).transpose(1, 2).flatten(2))


class Feed(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH), nn.Linear(WIDTH, 48)

    def forward(self, x):
        return self.w2(self.w3(x) * F.silu(self.w1(x)))


class Older(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.ln1, self.mixer, self.ln2, self.feed = norm(WIDTH), Mixer(), norm(WIDTH), Feed()

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, attention_mask=None, labels=None):
        x, positions = self.embed(input_ids), torch.arange(input_ids.shape[1], device=input_ids.device)
        seen = (positions[:, None] >= positions) & attention_mask.bool()[:, None, None]
        x = x + self.mixer(self.ln1(x), seen, positions[None])
        logits = self.head(x + self.feed(self.ln2(x))).float()
        shifted = logits[..., :-1, :].contiguous().view(-1, VOCABULARY)
        return SimpleNamespace(
            loss=nn.CrossEntropyLoss()(shifted, labels[..., 1:].reshape(-1)), logits=logits
        )


@pytest.mark.parametrize("norm", [Scale, nn.LayerNorm])
def test_leaves_and_an_inline_loss_are_fused(norm, launches):
    reference, fused = pair(Older(norm).to(DEVICE), backend="triton")
    assert fused.report.fused == {"norm": 2, "rope": 1, "mlp": 1, "loss": 1}
    inputs = batch((6, 3))
    with full_logits(VOCABULARY, 2 * 5) as built:
        fused(**inputs).loss.backward()
    assert not built and {"rope_kernel", "cross_entropy_kernel"} <= set(launches)
    fused.zero_grad()
    assert_trains_alike(reference, fused, inputs)
