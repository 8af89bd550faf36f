import pytest
import torch

from liger_lightning import apply
from liger_lightning._compat import host_copies
from liger_lightning._compat.host_copies import on_host, send_batch
from liger_lightning.monitor.tokens import TokenCounter
from tests.accuracy import DEVICE
from tests.models import assert_same, batch, loss_and_gradients, pair, tiny


@pytest.fixture(autouse=True)
def the_cpu_copies_too(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(host_copies, "send", lambda x, device: x.clone())


def sent(inputs):
    return send_batch({name: x.cpu() for name, x in inputs.items()}, torch.device(DEVICE))


def test_a_copy_serves_only_while_all_are_unchanged():
    host = {"a": torch.arange(3), "b": torch.arange(4)}
    a, b = send_batch(host, torch.device(DEVICE)).values()
    assert list(map(id, on_host(a, None, b))) == list(map(id, (host["a"], None, host["b"])))
    assert on_host(a, b + 0)[0] is a
    b[1:].zero_()
    assert on_host(a, b)[0] is a and on_host(a)[0] is host["a"]


@pytest.mark.parametrize("changes", [False, True])
def test_the_loss_and_the_counts_are_those_of_the_batch_on_the_device(changes):
    reference, fused = pair(tiny("llama"))
    inputs = sent(batch((9, 4, 7)))
    if changes:
        inputs["attention_mask"][0, 5:], inputs["labels"][0, 5:] = 0, -100
    assert_same(loss_and_gradients(fused, inputs), loss_and_gradients(reference, inputs))
    counter = TokenCounter(True, None)
    counter.add(inputs)
    real = counter.totals(torch.device(DEVICE))["real"]
    assert real.device.type == DEVICE and real == (16 if changes else 20)


@pytest.mark.gpu
def test_a_forward_waits_for_nothing(readouts):
    model = tiny("llama")
    apply(model)
    model(**sent(batch((9, 4, 7)))).loss.backward()
    inputs = sent(batch((9, 4, 7)))
    readouts.clear()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(**inputs).loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert readouts and all(readout._arrived is None for readout in readouts)
