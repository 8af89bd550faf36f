import types

import pytest
import torch
from torch.utils.data import DataLoader

from tests.accuracy import DEVICE
from tests.models import VOCABULARY, assert_same, batch, tiny
from tests.peaks import full_logits
from tests.rewrite.runtime.stand_in_card import with_room

composer = pytest.importorskip("composer")
import torchmetrics  # noqa: E402
from composer.loggers import InMemoryLogger  # noqa: E402
from composer.metrics import LanguageCrossEntropy, LanguagePerplexity, MaskedAccuracy  # noqa: E402
from composer.models import HuggingFaceModel  # noqa: E402

from liger_lightning.composer import Liger  # noqa: E402


class LargestLogit(torchmetrics.MaxMetric):
    def update(self, logits, labels):
        super().update(logits[labels != -100].max())


def usual_metrics():
    return [LanguageCrossEntropy(), LanguagePerplexity(), MaskedAccuracy()]


def rows():
    torch.manual_seed(1)
    inputs = batch((12, 7, 9, 11, 5, 12, 8, 10))
    # Few kinds of target, so that some are predicted rightly.
    inputs["labels"] = torch.where(inputs["labels"] < 0, -100, inputs["labels"] % 2)
    return [{name: x[row].cpu() for name, x in inputs.items()} for row in range(8)]


def trainer(*algorithms, family="llama", metrics=None, eval_metrics=None, data=None, **settings):
    torch.manual_seed(0)
    model = HuggingFaceModel(tiny(family), use_logits=True, metrics=metrics, eval_metrics=eval_metrics)
    loader = DataLoader(data or rows(), batch_size=4)
    defaults = {
        "optimizers": torch.optim.SGD(model.parameters(), lr=0.1),
        "train_dataloader": loader,
        "eval_dataloader": loader if metrics or eval_metrics else None,
        "max_duration": "2ep",
        "device_train_microbatch_size": 2,
        "device": composer.devices.DeviceGPU(allow_tf32=False) if DEVICE == "cuda" else "cpu",
        "precision": "fp32",
    }
    return composer.Trainer(
        model=model,
        algorithms=algorithms,
        loggers=InMemoryLogger(),
        progress_bar=False,
        **defaults | settings,
    )


def fit(*algorithms, **settings):
    """Everything logged about losses and metrics, the final weights, and the full logits that were built."""
    made = trainer(*algorithms, **settings)
    with full_logits(VOCABULARY, 2 * 12) as built:
        made.fit()
    (logger,) = (x for x in made.logger.destinations if isinstance(x, InMemoryLogger))
    logged = {
        name: torch.tensor([float(value) for _, value in values])
        for name, values in logger.data.items()
        if name.startswith(("loss/", "metrics/"))
    }
    made.close()
    return logged, made.state.model.model.state_dict(), built


@pytest.mark.filterwarnings("error:liger_lightning")
@pytest.mark.parametrize("family", ["llama", "mpt"])
def test_metrics_keep_their_values_with_no_full_logits(family, capsys):
    liger = Liger(verify=False)
    expected, weights, built = fit(family=family, metrics=usual_metrics())
    assert built and len(expected) == 7 and expected["metrics/eval/MaskedAccuracy"].max() > 0
    logged, fused_weights, built = fit(liger, family=family, metrics=usual_metrics())
    assert_same(logged, expected)
    assert_same(fused_weights, weights)
    # An evaluation batch has at most 31 targets, in 48 positions.
    assert all(shape[0] <= 31 for shape in built) and len(built) == 4
    # On a GPU, a note on graphs joins the report later.
    assert capsys.readouterr().out.count(str(liger.report).partition("\n  note     No CUDA")[0]) == 1


@pytest.mark.parametrize(("where", "when"), [("metrics", "training"), ("eval_metrics", "evaluation")])
def test_a_metric_that_needs_logits_gets_them_and_is_named(where, when):
    liger = Liger()
    expected, weights, _ = fit(**{where: [LargestLogit(), MaskedAccuracy()]})
    logged, fused_weights, _ = fit(liger, **{where: [LargestLogit(), MaskedAccuracy()]})
    assert_same(logged, expected)
    assert_same(fused_weights, weights)
    assert f"LargestLogit needs real logits, so {when} builds them" in str(liger.report)
    assert ("loss" in liger.report.fused) == (where == "eval_metrics")


def test_packed_rows_reach_mpt_with_their_positions():
    tokens, positions = torch.randint(VOCABULARY, (4, 10)), torch.arange(10) % 5
    packed = [
        {"input_ids": x, "position_ids": positions, "labels": x.masked_fill(positions == 0, -100)}
        for x in tokens
    ]
    apart = [{"input_ids": x, "labels": x} for x in tokens.view(8, 5)]
    settings = {"family": "mpt", "max_duration": "1ba", "device_train_microbatch_size": None}
    expected = fit(**settings, train_dataloader=DataLoader(apart, batch_size=8))
    assert_same(fit(Liger(), **settings, data=packed)[1], expected[1])


@pytest.mark.parametrize("first", [True, False], ids=["saved with Liger", "loaded with Liger"])
def test_checkpoints_load_with_or_without(first, tmp_path):
    expected = fit()[1]
    fit(*[Liger()] * first, save_folder=str(tmp_path), save_filename="saved.pt", max_duration="1ep")
    resumed = fit(*[Liger()] * (not first), load_path=str(tmp_path / "saved.pt"))[1]
    assert_same(resumed, expected)


def test_its_state_has_no_address_in_it():
    assert repr(Liger(strict=True, recompute="mlp")) == "Liger(recompute='mlp', strict=True)"
    assert Liger().state_dict() == {"format_version": 1}


@pytest.mark.filterwarnings("ignore:liger_lightning")
@pytest.mark.parametrize("change", [None, "replaced", "in place"])
def test_a_wrapper_that_scores_the_logits_itself(change, monkeypatch):
    def forward(self, inputs):
        outputs = self.model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        if change == "replaced":
            outputs["logits"] = outputs.logits / 2
        elif change:
            outputs.logits.div_(2)
        return outputs

    def loss(self, outputs, inputs):
        logits, labels = outputs.logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten()
        return torch.nn.functional.cross_entropy(logits, labels)

    monkeypatch.setattr(HuggingFaceModel, "forward", forward)
    monkeypatch.setattr(HuggingFaceModel, "loss", loss)
    (_, expected, _), (_, weights, built) = fit(), fit(Liger(verify=False))
    assert_same(weights, expected)
    assert change or not built


def usual_loss(outputs, inputs):
    return torch.nn.functional.cross_entropy(
        outputs.logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten()
    )


def by_a_setting(self, outputs, inputs):
    return usual_loss(outputs, inputs) * self.weight


def by_an_object(self, outputs, inputs):
    return usual_loss(outputs, inputs) * self.schedule.weight


def by_a_column(self, outputs, inputs):
    return usual_loss(outputs, inputs) * (0.5 if "attention_mask" in inputs else 1)


def by_the_length(self, outputs, inputs):
    return usual_loss(outputs, inputs) * (0.5 if outputs.logits.shape[1] > 8 else 1)


@pytest.mark.filterwarnings("ignore:liger_lightning")
@pytest.mark.parametrize("loss", [by_a_setting, by_an_object, by_a_column, by_the_length])
def test_a_wrappers_loss_that_only_looks_like_the_usual_one_at_first(loss):
    model, inputs = type("Own", (HuggingFaceModel,), {"loss": loss})(tiny().cpu()), rows()
    model.weight, model.schedule = 1.0, types.SimpleNamespace(weight=1.0)
    inputs = torch.utils.data.default_collate(inputs)
    expected = usual_loss(model(inputs), inputs) / 2
    composer.Trainer(model=model, algorithms=[Liger(verify=False)], device="cpu", progress_bar=False).close()
    model.weight = model.schedule.weight = 0.5
    torch.testing.assert_close(model.loss(model(inputs), inputs), expected)


@pytest.mark.parametrize("size", [2, 1])
def test_an_automatic_microbatch_shrinks_before_anything_is_recomputed(size):
    made = trainer(liger := Liger(verify=False), device_train_microbatch_size=size, max_duration="1ba")

    class Automatic(composer.Callback):
        def fit_start(self, state, logger):
            state.auto_microbatching = True  # The Trainer's argument is refused on a CPU.

    made.state.callbacks.append(Automatic())
    with with_room(1):
        made.fit()
    made.close()
    assert ("recompute='auto' chose" in str(liger.report)) == (size == 1)
