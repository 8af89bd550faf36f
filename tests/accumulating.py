"""What a script may do while gradients accumulate. Each situation returns what it has seen."""

from contextlib import ExitStack

import pytest
import torch
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook

from liger_lightning.ops._accumulation import InPlace
from tests.accuracy import DEVICE
from tests.models import assert_same, batch, gradients


@pytest.fixture
def added(monkeypatch):
    """The ids of the weights whose `.grad` has been handed to a product so far."""
    owners, total = [], InPlace.total

    def noted(self, owner, dtype):
        found = total(self, owner, dtype)
        owners.extend([] if found is None else [owner])
        return found

    monkeypatch.setattr(InPlace, "total", noted)
    return owners


def micro_batches():
    return [batch(lengths) for lengths in ((6, 4), (5, 7), (4, 6))]


def backward(model, inputs, autocast=None, scale=1 / 3):
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        loss = model(**inputs).loss
    (loss * scale).backward()


def _watched(model):
    layer = model.model.layers[-1]
    return [layer.self_attn.k_proj.weight, layer.mlp.down_proj.weight, model.lm_head.weight]


def _hooked(register):
    """The hooks come after the forward, which cannot have known of them."""

    def situation(model, loss):
        seen = {}
        with ExitStack() as hooks:
            for number, weight in enumerate(_watched(model)):
                hooks.enter_context(register(weight, lambda x, n=number: seen.__setitem__(n, x.clone()) or x))
            loss.backward()
        assert len(seen) == 3
        return [seen[n] for n in range(3)]

    return situation


def _node(weight):
    return get_gradient_edge(weight).node


def _nothing(model, loss):
    (loss / 3).backward()


def _hook_on_several(model, loss):
    seen = []
    with register_multi_grad_hook(_watched(model), lambda grads: seen.extend(x.clone() for x in grads)):
        loss.backward()
    return seen


def _retained(model, loss):
    loss.backward(retain_graph=True)
    seen = torch.autograd.grad(loss, _watched(model), retain_graph=True)
    (2 * loss).backward()
    return seen


def _held(model, loss):
    held = [x.grad for x in _watched(model)]
    loss.backward()
    return held


def _replaced(by):
    def situation(model, loss):
        held = [x.grad for x in _watched(model)]
        for weight in _watched(model):
            weight.grad = by(weight.grad)
        loss.backward()
        return held

    return situation


def _frozen_meanwhile(model, loss):
    for weight in _watched(model):
        weight.requires_grad_(False)
    loss.backward()
    for weight in _watched(model):
        weight.requires_grad_()


def _penalised(model, loss):
    (loss + sum(x.square().sum() for x in _watched(model)) / 100).backward()


def _zeroed(model, loss):
    model.zero_grad(set_to_none=False)
    loss.backward()


SITUATIONS = {
    "nothing": _nothing,
    "a tensor's hook": _hooked(lambda x, see: x.register_hook(lambda grad: 2 * see(grad))),
    "a hook after accumulation": _hooked(
        lambda x, see: x.register_post_accumulate_grad_hook(lambda own: (see(own.grad), None)[1])
    ),
    "a node's pre-hook": _hooked(lambda x, see: _node(x).register_prehook(lambda grads: (2 * see(*grads),))),
    "a node's hook": _hooked(lambda x, see: _node(x).register_hook(lambda _, grads: (see(*grads), None)[1])),
    "a hook on several": _hook_on_several,
    "autograd.grad": lambda model, loss: torch.autograd.grad(loss, _watched(model)),
    "some inputs": lambda model, loss: loss.backward(inputs=_watched(model)[:1]),
    "retain_graph": _retained,
    "a held gradient": _held,
    "a replaced gradient": _replaced(lambda grad: 2 * grad),
    "a dropped gradient": _replaced(lambda grad: None),
    "a transposed gradient": _replaced(lambda grad: grad.T.contiguous().T),
    "a sparse gradient": _replaced(torch.Tensor.to_sparse),
    "a weight that freezes": _frozen_meanwhile,
    "a second use": _penalised,
    "zeroing in place": _zeroed,
}


def assert_accumulates_alike(reference, fused, situation):
    """The situation comes in the second of three micro-batches."""
    (first, second, third), results = micro_batches(), []
    for model in (fused, reference):
        backward(model, first)
        seen = SITUATIONS[situation](model, model(**second).loss)
        backward(model, third)
        results.append(dict(enumerate(seen or ())) | gradients(model))
    assert_same(*results)


def _matrices(model):
    return [x for x in model.model.layers.parameters() if x.ndim == 2]


def _one_value(model):
    for weight in _matrices(model):
        weight.data[-1, -2] += 0.25


def _swapped(model):
    for weight in _matrices(model):
        weight.data = weight.data.flip(0)


# These are ways to change the layers' weights. Most leave no trace on the host.
CHANGES = {
    "one value through .data": _one_value,
    "foreach on .data": lambda model: torch._foreach_mul_([x.data for x in _matrices(model)], 0.9),
    "new .data": _swapped,
    "a load": lambda model: model.load_state_dict({k: x.flip(0) for k, x in model.state_dict().items()}),
    "a fused optimizer": lambda model: torch.optim.AdamW(_matrices(model), 0.01, fused=True).step(),
    "another dtype and back": lambda model: model.model.layers.bfloat16().float(),
}
