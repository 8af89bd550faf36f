"""Implements `liger-lightning eval`, which scores a run's model beside the one that it started from."""

import copy
import dataclasses
import gc
import math
import os
from pathlib import Path

import numpy as np
import torch
import tqdm

import liger_lightning

from ..config.advice import advising_for_recipes
from ..config.data import Loader, Source
from ..config.load import locate
from ..data.files.kinds import kind_of
from ..data.files.splits import splits_of
from ..data.files.walking import entries, folders_in
from ..errors import RecipeError, first_line
from ..export import snapshot
from ..export.finding import logged_first_loss, logged_losses
from ..memory import fitted
from ..model import models
from ..model.placed import PlacedModel
from ..model.trainee import build_trainee
from ..objectives.base import GlobalBatch
from ..objectives.objective_model import ObjectiveModel
from ..plan import Plan, position_limit
from ..run.means import MeanTracker
from .answers import Question, ask, choose_questions
from .comparison import Comparison, Scores, check_output
from .stored_run import RunRequest, StoredRun

_LOGGED_WITHIN = 0.02  # Rounding to 16 bits moves a loss by less than this, or than this share of it.
_HOW_A_FILE_IS_READ = ("encoding", "delimiter", "sep", "quoting")
_ANSWERS = 100
_LOADERS = ("train_loader", "eval_loader")
_KEYS_HINT = "`eval` takes recipe keys after RUN, such as train_loader.dataset.columns.prompt=NAME."


@advising_for_recipes()
def evaluate(
    request: RunRequest,
    data: str | None,
    output: Path | None,
    answers: int | None,
    max_new_tokens: int | None,
) -> None:
    if output:
        check_output(output)
    run = StoredRun(request, compares=True)
    with run.explaining():
        if max_new_tokens and "rewards" in (objective := run.recipe.objective or {}):
            objective["max_new_tokens"] = max_new_tokens
        if answers is not None and "rewards" in (run.recipe.objective or {}):
            raise RecipeError(
                "`--answers` does not go with GRPO, which rewards replies to every prompt. Remove it, or "
                "name fewer rows: --data FILE"
            )
        answers = _ANSWERS if answers is None else answers
        plan = _plan(run, data)
        assert plan.eval
        rows, ends = np.concatenate(plan.batching.eval_rows()), run.end_tokens(plan.tokenizer, plan)
        # Rows that are prompts have no answer to match, and their rewards say more.
        questions = (
            [] if plan.samples_replies else choose_questions(plan.eval, rows, ends, answers, max_new_tokens)
        )
        plan.objective.import_code(plan.batching)
        plan.objective.prepare(plan.context(plan.schedule.steps))
        # The trained model comes first, since it is the one that may be refused.
        load = run.load_export(plan.objective.hold) if run.saved.is_export else run.load_checkpoint(plan)
        trained, base = _score(plan, load, questions, ends), None
        del load
        gc.collect()  # A rewritten model refers to itself.
        if run.has_base:
            base = _score(
                plan, build_trainee(plan.model, plan.objective.hold, plan.placement), questions, ends
            )
    examples = sum(len(plan.eval.places(row)) for row in rows)
    names = [tokenised.name for tokenised in plan.eval.sets]
    comparison = Comparison(run.saved, names, examples, questions, base, trained, plan.tokenizer)
    print("\n".join([*comparison.lines(), *_remarks(run, plan, base, trained, data)]), flush=True)
    if output:
        comparison.write(output)
        print(f"Written to {output}")


def _plan(run: StoredRun, data: str | None) -> Plan:
    recipe = run.recipe
    if "max_seq_len" in run.typed:  # A stored recipe repeats it in each loader, where it would win.
        for key in _LOADERS:
            if (loader := getattr(recipe, key)) and f"{key}.dataset.max_seq_len" not in run.typed:
                loader.dataset.max_seq_len = recipe.max_seq_len
    if not run.folder:
        _read_as_the_model_would(run)
    if data:
        # The run's own rows are not needed then, and may be gone.
        recipe.train_loader = recipe.eval_loader = _loader_of(data, run)
        if "eval_subset_num_batches" not in run.typed:
            recipe.eval_subset_num_batches = -1
        recipe.scheduler.name = "constant"  # These rows may be too few for the run's own schedule.
    elif not recipe.evaluates:
        problem = "the run held out no rows" if run.folder else "this model is not in the folder of its run"
        raise RecipeError(f"{problem}. Name rows to score it on: --data FILE")
    else:
        run.require_data()
    try:
        plan = fitted(run.plan())
    except RecipeError as error:
        raise RecipeError(
            f"{error} {_KEYS_HINT}" if data and "columns:" in str(error) else str(error)
        ) from None
    if (
        not data
        and recipe.train_loader.dataset.eval_fraction
        and snapshot.has_other_rows(run.snapshot, plan.train)
    ):
        raise RecipeError(
            "the data has changed since the run, or the keys that it is read by, so the rows that it held "
            "out are not known. Put them back, or name rows to score it on: --data FILE"
        )
    return plan


def _read_as_the_model_would(run: StoredRun) -> None:
    """Fills in how rows are read for an export that has no recipe to say."""
    dataset = run.recipe.train_loader.dataset
    if "train_loader.dataset.chat_template" not in run.typed:
        dataset.chat_template = bool(run.tokenizer().chat_template)
    if positions := position_limit(models.load_config(run.recipe.model, run.notices))[1]:
        dataset.max_seq_len = min(dataset.max_seq_len or positions, positions)


def _loader_of(data: str, run: StoredRun) -> Loader:
    """Returns a loader that reads `data` as the run read its first set, but for the keys that were typed."""
    like = run.recipe.eval_loader or run.recipe.train_loader
    first, name = like.dataset.sources[0], locate(data, Path.cwd())
    source = {field.name: getattr(first, field.name) for field in dataclasses.fields(Source)}
    is_alike = Path(name).suffix and Path(name).suffix == Path(str(first.hf_name)).suffix
    options = {key: x for key, x in first.hf_kwargs.items() if key in _HOW_A_FILE_IS_READ and is_alike}
    source |= {
        "split": _held_out_split(name),
        "hf_kwargs": first.hf_kwargs if name == first.hf_name else options,
    }
    for key in _LOADERS:
        fields = {typed.split(".")[2] for typed in run.typed if typed.startswith(f"{key}.dataset.")}
        if loader := getattr(run.recipe, key):
            source |= {field: x for field, x in vars(loader.dataset).items() if field in fields}
    source |= {"hf_name": name, "mix": [], "eval_fraction": None, "shuffle": False}
    return Loader(dataset=dataclasses.replace(like.dataset, **source))


def _held_out_split(name: str) -> str | None:
    """Returns the split to score of a folder or a Hub dataset, where the default would be `train`."""
    if not os.path.isdir(name):
        return None if os.path.isabs(name) or kind_of(Path(name)) else "test"
    paths = (path for folder in folders_in(Path(name)) for path in entries(folder) if kind_of(path))
    found = {split for path in paths for split in splits_of(path.relative_to(name))}
    return next((split for split in ("test", "validation") if split in found), None)


@torch.no_grad()
def _score(plan: Plan, placed: PlacedModel, questions: list[Question], ends: set[int]) -> Scores:
    module, feed, shows_progress = placed.module.eval(), plan.eval, plan.recipe.progress_bar
    assert feed
    objective, means = copy.copy(plan.objective), MeanTracker()  # It remembers the model that it has scored.
    model = module.model if isinstance(module, ObjectiveModel) else module
    batches = plan.batching.eval_rows()
    global_batch = GlobalBatch(feed, np.concatenate(batches))
    if plan.liger is not None:
        try:
            liger_lightning.apply(module, **plan.liger)
        except RuntimeError as error:
            raise RecipeError(f"`algorithms.liger`: {first_line(error)}") from None
    feed.expect(batches)
    for rows in tqdm.tqdm(batches, "Loss", disable=not shows_progress, delay=1, leave=False):
        batch = {name: values.to(plan.ranks.device) for name, values in feed.collate(rows).items()}
        with plan.placement.autocast():
            outcome = objective.held_out_loss(module, batch, global_batch)
        means.add("loss", outcome.loss, batch["supervised"].sum())
        for name, mean in outcome.terms.items():
            means.add(name, mean, outcome.counts[name])
    with plan.placement.autocast():
        answers = ask(model, feed, questions, plan.tokenizer, ends, shows_progress)
    return Scores(objective.held_out_means(means.send(plan.ranks).read()[0]), answers)


def _remarks(run: StoredRun, plan: Plan, base: Scores | None, trained: Scores, data: str | None) -> list[str]:
    """Returns what the reader must know to judge the figures."""
    assert plan.eval
    lines, counts = [""], plan.eval.sets[0].counts
    if data and (counts.truncated or counts.dropped):
        lines.append(
            f"Notice: of {counts.rows:,} rows, {counts.truncated:,} were cut at `max_seq_len`, and "
            f"{counts.dropped:,} were dropped, as too long or with no answer. To keep long rows whole, add "
            f"a max_seq_len=N above {plan.eval.dataset.max_seq_len}"
        )
    if not run.folder:
        how = "through" if plan.eval.dataset.chat_template else "without"
        lines.append(
            f"Notice: the export has no recipe, so prompts went {how} a chat template. "
            "train_loader.dataset.chat_template=true or false decides that."
        )
    if not run.has_base:
        lines.append("Notice: to compare it with its base, add model.pretrained_model_name_or_path=BASE")
    # Rounding may change a sampled token, and with it a whole reply.
    if run.folder and not (data or plan.samples_replies):
        logged, first = logged_losses(run.folder).get(run.saved.step or 0), logged_first_loss(run.folder)
        if _differs(trained, logged):
            lines.append(
                f"WARNING: the run logged a held-out loss of {logged:.4f} at this step. Either the rows or "
                "the model have changed since, or `eval_subset_num_batches` chose other rows on several "
                "ranks."
            )
        elif base and _differs(base, first):
            lines.append(
                f"WARNING: the run logged a held-out loss of {first:.4f} before its first step, so this base "
                "is not the model that it started from."
            )
    return lines if lines[1:] else []


def _differs(scores: Scores, logged: float | None) -> bool:
    loss = scores.means["loss"]
    return logged is not None and not math.isclose(
        logged, loss, rel_tol=_LOGGED_WITHIN, abs_tol=_LOGGED_WITHIN
    )
