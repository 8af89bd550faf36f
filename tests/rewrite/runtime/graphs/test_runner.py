"""When the layers are replayed, when they run eagerly, and when the pool gives way."""

import copy
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from liger_lightning import Options, apply
from liger_lightning.rewrite.runtime.graphs import capture, runner
from liger_lightning.rewrite.trainers import TrainerRewrite
from tests.accuracy import DEVICE
from tests.block.test_block import with_lora
from tests.models import (
    BEFORE_5,
    assert_same,
    batch,
    loss_and_gradients,
)
from tests.rewrite.runtime.graphs.twins import (
    EXPERTS,
    OPTIONS,
    assert_alike,
    narrow,
    runner_of,
    twins,
)
from tests.rewrite.runtime.graphs.twins import graphs_anywhere as graphs_anywhere


def test_hooks_and_checkpoints_run_eagerly():
    eager, replayed = twins(narrow(num_hidden_layers=1))
    inputs, seen = batch((4,)), []
    assert_alike(eager, replayed, inputs, 1)

    def whole_model_checkpointed(model):
        return checkpoint(lambda: model(**inputs).loss, use_reentrant=False)

    with pytest.warns(UserWarning, match="a checkpoint"):
        assert_alike(eager, replayed, whole_model_checkpointed, 0)
    with replayed.model.layers[0].register_forward_hook(lambda *_: seen.append(1)):
        replayed(**inputs)
    assert seen == [1] and "graphs" not in replayed.report.ran
    assert_alike(eager, replayed, inputs, 0)  # The pool has given way to the unfused layers.
    replayed.model.layers[0].mlp.up_proj.weight.register_hook(seen.append)
    assert_alike(eager, replayed, inputs, 1)
    assert len(seen) == 2


@pytest.mark.skipif(BEFORE_5, reason="its experts are a list of modules")
def test_own_code_that_waits_or_draws_is_declined():
    waits = twins(
        narrow("qwen3_moe", num_hidden_layers=1, experts_implementation="eager", **EXPERTS), experts=False
    )
    draws = twins(narrow("phi3", num_hidden_layers=1, head_dim=16, resid_pdrop=0.5))
    for models, reason in [(waits, "waits for the device"), (draws, "draws random numbers")]:
        with pytest.warns(UserWarning, match=reason):
            assert_alike(*models, batch((5, 3)), 0)


def test_a_capture_that_fails_leaves_the_run_whole(monkeypatch):
    eager, replayed = twins(narrow(num_hidden_layers=1))
    weights = list(replayed.parameters())

    def short_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(capture.Capture, "_record_backward", short_of_memory)
    with pytest.warns(UserWarning, match="no room"):
        assert_alike(eager, replayed, batch((5, 3)), 0)
    assert all(a is b for a, b in zip(weights, replayed.parameters(), strict=True))


def test_captures_stop_when_their_time_is_spent(monkeypatch):
    eager, replayed = twins(narrow(num_hidden_layers=1))
    replayed(**batch((17,)))
    monkeypatch.setattr(runner, "CAPTURE_SECONDS", 0)
    assert_alike(eager, replayed, batch((3, 4)), 1)
    with pytest.warns(UserWarning, match="time for captures is spent"):
        replayed(**batch((33,)))
    assert [list(captures) for captures in runner_of(replayed).stack.captures.values()] == [[32]]


def test_deleting_the_model_frees_it():
    _, replayed = twins(narrow(num_hidden_layers=1))
    loss_and_gradients(replayed, batch((3,)))
    pool, layer = weakref.ref(runner_of(replayed).stack.pool), weakref.ref(replayed.model.layers[0])
    gc.disable()
    try:
        del replayed
        assert pool() is None and layer() is None
    finally:
        gc.enable()


def test_a_trainer_says_once_what_graphs_do(capsys):
    model = narrow(num_hidden_layers=1)
    session = TrainerRewrite(model, Options(graphs=True, verify=False, **OPTIONS), torch.device(DEVICE))
    session.announce()
    for _ in range(3):
        model(**batch((3,)))
        session.after_step(True)
    first, later = capsys.readouterr().out.splitlines()[-2:]
    assert "In the first step" in first and "will replay the layers from the next step on." in first
    assert later == "liger_lightning: CUDA graphs replay the layers."


def test_true_says_why_it_cannot_and_strict_holds_it():
    model = narrow()
    apply(model, graphs=True, backend="torch", strict=True)
    with pytest.raises(RuntimeError, match=r"graphs=True, but .* need a CUDA device and the Triton back end"):
        model(**batch())
    with pytest.raises(ValueError, match="True, False or 'auto'"):
        apply(model, graphs="always")
    with pytest.raises(ValueError, match="Turn block or unpad on"):
        apply(model, graphs=True, block=False, unpad=False)


class Adapted(torch.nn.Linear):
    """A user's own adapter, whose scale a script changes."""

    def forward(self, x):
        return super().forward(x) + self.settings.scale * x.sin()


@pytest.mark.filterwarnings("ignore:liger_lightning")
def test_foreign_code_is_never_recorded():
    model = narrow(num_hidden_layers=1)
    linear = model.model.layers[0].mlp.up_proj
    linear.__class__, linear.settings = Adapted, SimpleNamespace(scale=1.0)
    (eager, replayed), inputs = twins(model), batch((5, 5))
    for scale in (1.0, 1.0, 0.25):
        for twin in (eager, replayed):
            twin.model.layers[0].mlp.up_proj.settings.scale = scale
        assert_alike(eager, replayed, inputs, 0)
    assert "would skip the code of Adapted" in str(replayed.report)


@pytest.mark.filterwarnings("ignore:liger_lightning")
def test_a_trained_tensor_that_is_no_parameter_is_never_recorded():
    eager, replayed = twins(with_lora(narrow(num_hidden_layers=1)))
    scales, inputs = [torch.tensor(0.5, device=DEVICE, requires_grad=True) for _ in range(2)], batch((5, 3))
    for model, scale in zip((eager, replayed), scales, strict=True):
        model.base_model.model.model.layers[0].mlp.up_proj.scaling["default"] = scale
    for _ in range(3):
        assert_alike(eager, replayed, inputs, 0)
    assert_same({"scale": scales[1].grad}, {"scale": scales[0].grad})


@pytest.mark.parametrize(
    ("run", "keeps_the_pool"),
    [
        (lambda model: model.eval()(**batch((3,))), False),
        (lambda model: model(**batch((30,))), False),
        (lambda model: model.generate(batch((3,))["input_ids"], max_new_tokens=2), False),
        (lambda model: model(**batch((3,))), True),  # A reference's pass is part of the step.
    ],
)
def test_the_pool_gives_way_to_an_evaluation_and_comes_back(run, keeps_the_pool):
    (eager, replayed), inputs = twins(narrow(num_hidden_layers=1)), batch((5, 3))
    assert_alike(eager, replayed, inputs, 1)
    pool = weakref.ref(runner_of(replayed).stack.pool)
    with torch.no_grad():
        run(replayed)
    assert (pool() is not None) == keeps_the_pool
    replayed.train()(**inputs)
    assert_alike(eager, replayed, inputs, 1)


def test_a_forward_of_any_model_that_runs_out_of_memory_takes_the_pool():
    eager, replayed = twins(narrow(num_hidden_layers=1))
    assert_alike(eager, replayed, batch((5, 3)), 1)
    pool = weakref.ref(runner_of(replayed).stack.pool)

    def allocate(*_):
        if pool() is not None:
            raise torch.OutOfMemoryError

    eager.get_input_embeddings().register_forward_hook(allocate)
    assert eager(**batch()).loss.isfinite() and pool() is None


def test_a_weight_that_is_replaced_is_freed_at_once():
    eager, replayed = twins(narrow(num_hidden_layers=1))
    assert_alike(eager, replayed, batch((5, 3)), 1)
    earlier = weakref.ref(replayed.model.layers[0].mlp.up_proj.weight)
    replayed.load_state_dict(copy.deepcopy(eager.state_dict()), assign=True)
    gc.collect()
    assert earlier() is None
