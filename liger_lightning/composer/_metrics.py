"""Keeps a HuggingFaceModel's metrics right without full logits."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from composer.models import HuggingFaceModel
from torch import nn

from ..rewrite.modules.head.call import HeadCall
from ..rewrite.modules.head.lazy_logits import defer, scored_rows_suffice
from ..rewrite.probing import stand_in
from ..rewrite.probing.probe import sample, sandbox
from ._overrides import override

if TYPE_CHECKING:
    from torchmetrics import Metric

_CLASSES = 11


def _reads_only_scores(metric: Metric) -> bool:
    """Returns whether the metric comes to its usual value from what the fused loss leaves behind."""
    with sandbox():
        head, hidden = stand_in.linear(stand_in.WIDTH, _CLASSES), sample(3, 8, stand_in.WIDTH)
        logits = head(hidden).detach()
        labels = torch.where(torch.rand(3, 8) < 0.5, logits.argmax(-1), torch.randint(_CLASSES, (3, 8)))
        labels[:, ::3] = -100
        call = HeadCall(head, hidden, head.weight, head.bias, "torch", None)
        call.close()
        lazy = defer(call)
        nn.functional.cross_entropy(lazy.flatten(0, 1), labels.flatten())
        values = []
        try:
            for outputs in (logits, lazy):
                twin = copy.deepcopy(metric).cpu()
                twin.reset()
                twin.sync_on_compute = twin._to_sync = False
                with torch.no_grad(), scored_rows_suffice(outputs, labels):
                    twin.update(outputs, labels)
                values.append(twin.compute())
            torch.testing.assert_close(*values)
        except Exception:  # A metric may expect anything of its inputs.
            return False
    return call.built_for is None


def needing_logits(model: HuggingFaceModel, is_train: bool) -> list[str]:
    """Returns the names of the metrics that need full logits."""
    # llm-foundry always lists its in-context metrics. Their batches have a "mode", and get real logits.
    return [
        name
        for name, metric in (model.get_metrics(is_train) or {}).items()
        if all(kind.__name__ != "InContextLearningMetric" for kind in type(metric).__mro__)
        if not _reads_only_scores(metric)
    ]


def is_labelled(batch: object) -> bool:
    return isinstance(batch, Mapping) and "labels" in batch and "mode" not in batch


def install(model: HuggingFaceModel, fused_evaluation: bool) -> None:
    """Makes the model update its metrics from the fused loss where it can."""
    override(model, "eval_forward", _eval_forward, fused_evaluation)
    score_metrics = [
        type(m) for train in (True, False) for m in model.get_metrics(train).values() if _reads_only_scores(m)
    ]
    override(model, "update_metric", _update_metric, tuple(score_metrics))


# Stored pickles name the next two functions, with their leading arguments.
def _eval_forward(model: HuggingFaceModel, fused: bool, batch: object, outputs: object = None) -> object:
    # With `use_logits`, Composer would drop the labels first, and the model would build full logits.
    if fused and outputs is None and is_labelled(batch):
        outputs = model.forward(batch)
    return type(model).eval_forward(model, batch, outputs)


def _update_metric(
    model: HuggingFaceModel, score_metrics: tuple[type, ...], batch: object, outputs: object, metric: Metric
) -> object:
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
    with scored_rows_suffice(
        logits if type(metric) in score_metrics and model.labels is not None else None, model.labels
    ):
        return type(model).update_metric(model, batch, outputs, metric)
