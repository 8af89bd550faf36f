"""A ComposerModel that `Liger` has changed can be copied and pickled."""

import copy
import pickle
import pickletools
from functools import partial

import pytest
import torch

from tests.models import assert_same, tiny

composer = pytest.importorskip("composer")
from tests.composer.test_liger import HuggingFaceModel, Liger, rows, usual_metrics  # noqa: E402


class OwnLoss(HuggingFaceModel):
    def forward(self, batch):
        return self.model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])

    def loss(self, outputs, batch):
        logits, labels = outputs.logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
        return torch.nn.functional.cross_entropy(logits, labels)


@pytest.fixture
def models():
    """A plain model, and a copy that a trainer with `Liger` has held."""
    plain = OwnLoss(tiny().cpu(), use_logits=True, metrics=usual_metrics())
    held = copy.deepcopy(plain)
    composer.Trainer(model=held, algorithms=[Liger(verify=False)], device="cpu", progress_bar=False).close()
    assert {"forward", "loss", "eval_forward", "update_metric"} <= vars(held).keys()
    return plain, held


def results(model):
    batch = torch.utils.data.default_collate(rows())
    found = {"loss": model.loss(model(batch), batch)}
    found["loss"].backward()
    found |= {name: weight.grad for name, weight in model.named_parameters()}
    with torch.no_grad():
        outputs = model.eval_forward(batch)
        for name, metric in model.get_metrics(False).items():
            model.update_metric(batch, outputs, metric)
            found[name] = metric.compute()
    return found


def test_a_pickle_names_nothing_private_and_gives_the_same_results(models):
    plain, held = models
    data = pickle.dumps(held, 2)
    names = {x for op, x, _ in pickletools.genops(data) if op.name == "GLOBAL" and x.startswith("liger")}
    assert names == {"liger_lightning load_forward"}
    assert_same(results(pickle.loads(data)), results(plain))


def test_a_copy_keeps_the_overrides_for_its_own_weights(models):
    plain, held = models
    twin = copy.deepcopy(held)
    assert twin.loss.func is held.loss.func
    assert_same(results(twin), results(plain))
    assert all(weight.grad is None for weight in held.parameters())


def test_what_pickles_of_formats_1_and_2_hold_still_runs(models):
    plain, held = models
    for method, name, arguments in (
        ("forward", "_own_loss\n_forward", ()),
        ("loss", "_own_loss\n_loss", ()),
        ("eval_forward", "_metrics\n_eval_forward", (True,)),
        ("update_metric", "_metrics\n_update_metric", (tuple(map(type, usual_metrics())),)),
    ):
        function = pickle.loads(f"cliger_lightning.composer.{name}\n.".encode())
        vars(held)[method] = partial(function, held, *arguments)
    assert_same(results(pickle.loads(pickle.dumps(held))), results(plain))
