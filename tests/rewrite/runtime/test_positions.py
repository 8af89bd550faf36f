"""M-RoPE's positions are worked out on the host right after the tower's call, and are the model's own."""

import pytest
import torch

from tests.models import BEFORE_5, pair
from tests.rewrite.discovery.test_vision_language import qwen
from tests.rewrite.runtime.test_deferred import with_pictures

pytestmark = pytest.mark.skipif(BEFORE_5, reason="its configs are laid out otherwise")


@pytest.fixture(scope="module")
def wrappers():
    return [x.model for x in pair(qwen("qwen3_vl", num_hidden_layers=1), block=False)]


def observed(wrapper, inputs, monkeypatch):
    """The positions that the language model gets, and the order of the wrapper's work."""
    events, seen, kind = [], [], type(wrapper)
    for_an_image, placeholders = kind.get_vision_position_ids, kind.get_placeholder_mask

    def image(*args, **kwargs):
        events.append((positions := for_an_image(*args, **kwargs)).device.type)
        return positions

    def before(_, args, kwargs):
        seen.append(kwargs["position_ids"])

    with (
        monkeypatch.context() as patch,
        wrapper.language_model.register_forward_pre_hook(before, with_kwargs=True),
    ):
        patch.setattr(kind, "get_vision_position_ids", image)
        patch.setattr(
            kind, "get_placeholder_mask", lambda *a, **k: events.append("merge") or placeholders(*a, **k)
        )
        wrapper(**{name: x.clone() for name, x in inputs.items() if name != "labels"})
    return (seen[0], wrapper.rope_deltas), events


def test_they_are_made_once_and_early(wrappers, monkeypatch):
    inputs = with_pictures((9, 6, 7), {0: 1, 2: 3}, "left")
    (theirs, _), (ours, events) = (observed(x, inputs, monkeypatch) for x in wrappers)
    torch.testing.assert_close(ours, theirs)
    assert events == ["cpu", "cpu", "merge"]


@pytest.mark.parametrize("change", ["in place", "another argument"])
def test_a_wrong_guess_is_not_used(change, wrappers, monkeypatch):
    inputs, kind = with_pictures((9, 6), {0: 1}), type(wrappers[0])
    compute = kind.compute_3d_position_ids

    def without_a_mask(self, attention_mask, **kwargs):
        return compute(
            self, attention_mask=attention_mask.fill_(1) if change == "in place" else None, **kwargs
        )

    monkeypatch.setattr(kind, "compute_3d_position_ids", without_a_mask)
    (theirs, _), (ours, events) = (observed(x, inputs, monkeypatch) for x in wrappers)
    torch.testing.assert_close(ours, theirs)
    assert events == ["cpu", "merge", ours[0].device.type]
