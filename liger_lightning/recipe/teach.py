"""Implements `liger-lightning teach`, which stores teachers' top-k outputs in FuseLLM's columns."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import tqdm

from ..ops._criterion import shaped
from .config.advice import advising_for_recipes
from .config.parse import Notices
from .config.schema import Recipe
from .data import stored_teachers
from .data.feed import Batch, Feed
from .errors import RecipeError
from .memory import fitted
from .model.adapter_start import settle_adapters
from .objectives.objective_model import ObjectiveModel
from .objectives.teachers import first_classes, plan_teacher
from .plan import Plan, make_plan
from .ranks import Ranks
from .storage.atomic import atomically

_LOGIT_ROWS = 512
_TOKENS_IN_A_GROUP = 1 << 16


@advising_for_recipes()
def teach(recipe: Recipe, path: Path, notices: Notices, output: Path, top_k: int, further: list[str]) -> str:
    """Returns what to tell the user."""
    ranks = Ranks.from_environment()
    if ranks.count > 1:
        raise RecipeError("`teach` runs in one process. Start it without a launcher.")
    if not (recipe.objective and recipe.objective.get("teacher")):
        raise RecipeError("no teacher is named. Add: objective.name=distill objective.teacher=NAME")
    if output.exists():
        raise RecipeError(f"{output} exists. Choose another --output.")
    recipe.precision = recipe.precision if ranks.device.type == "cuda" else "fp32"
    settle_adapters(recipe, notices)
    plan = fitted(make_plan(recipe, path.resolve().parent, ranks, notices))
    if not 1 <= top_k <= plan.model.classes:
        raise RecipeError(f"--top-k is {top_k}. Give 1 to {plan.model.classes:,}.")
    assert plan.objective.frozen_model
    others = [
        plan_teacher(name, plan.model, plan.tokenizer, recipe.base_precision, notices) for name in further
    ]
    planned = [plan.objective.frozen_model, *others]
    feeds = {"train": plan.train} | ({"validation": plan.eval} if plan.eval else {})
    for teacher, feed in itertools.product(others, feeds.values()):
        teacher.check_tokens(feed)
    try:
        teachers = [plan.context().frozen(teacher) for teacher in planned]
        output.parent.mkdir(parents=True, exist_ok=True)
        with atomically(output) as folder:
            folder.mkdir()
            for name, feed in feeds.items():
                _write(folder / f"{name}.parquet", _rows(plan, feed, teachers, top_k), len(teachers))
    except torch.OutOfMemoryError:
        raise RecipeError("the GPU is out of memory. Lower `device_train_microbatch_size`.") from None
    except OSError as error:
        raise RecipeError(
            f"{output}: {error.strerror or error}. Check the path and the free space."
        ) from None
    overrides = [
        f"{loader}_loader.dataset=null {loader}_loader.dataset.hf_name={output / name}.parquet"
        for loader, name in zip(("train", "eval"), feeds, strict=False)
    ]
    return f"Stored in {output}. To train on it, add:\n  objective.teacher=null {' '.join(overrides)}"


def _outputs(
    holder: ObjectiveModel, batch: Batch, classes: int, top_k: int
) -> list[tuple[list[list[float]], list[list[int]], float]]:
    """Returns each row's top logits, their ids, and its cross-entropy."""
    inputs, target = holder.read(batch)
    rows, head = first_classes(inputs, classes)
    real, pieces = batch["attention_mask"].bool(), []
    for x, wanted in zip(rows[real].split(_LOGIT_ROWS), target[real].split(_LOGIT_ROWS), strict=True):
        logits = shaped(x if head.weight is None else F.linear(x, head.weight, head.bias), *head[2:])
        pieces.append((*logits.topk(top_k), F.cross_entropy(logits, wanted, reduction="none")))
    lengths = real.sum(1).tolist()
    logits, indices, losses = (torch.cat(parts).cpu().split(lengths) for parts in zip(*pieces, strict=True))
    means = [float(loss.sum() / count) for loss, count in zip(losses, batch["supervised"], strict=True)]
    return [(x.tolist(), ids.tolist(), mean) for x, ids, mean in zip(logits, indices, means, strict=True)]


def _rows(plan: Plan, feed: Feed, teachers: list[torch.nn.Module], top_k: int) -> Iterator[dict[str, object]]:
    device, size = plan.ranks.device, plan.batching.microbatch
    vocabulary = stored_teachers.vocabulary_digest(plan.tokenizer)
    for start in tqdm.trange(0, len(feed), size, desc="Teaching", disable=not plan.recipe.progress_bar):
        batch = feed.collate(range(start, min(start + size, len(feed))))
        moved = {name: values.to(device) for name, values in batch.items()}
        with torch.no_grad(), plan.placement.autocast():
            results = [
                run(partial(_outputs, batch=moved, classes=plan.model.classes, top_k=top_k))
                for run in teachers
            ]
        for number, real in enumerate(batch["attention_mask"].bool()):
            row = {
                name: batch[name][number, real].tolist() for name in ("input_ids", "attention_mask", "labels")
            }
            stored: dict[str, object] = {
                "format_version": stored_teachers.FORMAT_VERSION,
                "vocabulary": vocabulary,
            }
            for teacher, result in enumerate(results):
                stored.update(zip(stored_teachers.columns(teacher), result[number], strict=True))
            yield row | stored


def _write(path: Path, rows: Iterator[dict[str, Any]], teachers: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    ids = pa.list_(pa.int32())
    kinds = {"format_version": pa.int32(), "vocabulary": pa.string()}
    kinds |= dict.fromkeys(("input_ids", "attention_mask", "labels"), ids)
    for teacher in range(teachers):
        types = pa.list_(pa.list_(pa.float32())), pa.list_(ids), pa.float32()
        kinds.update(zip(stored_teachers.columns(teacher), types, strict=True))
    schema, group, tokens = pa.schema(kinds), [], 0
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for row in rows:
            group.append(row)
            tokens += len(row["input_ids"])
            if tokens >= _TOKENS_IN_A_GROUP:
                writer.write_table(pa.Table.from_pylist(group, schema))
                group, tokens = [], 0
        writer.write_table(pa.Table.from_pylist(group, schema))
