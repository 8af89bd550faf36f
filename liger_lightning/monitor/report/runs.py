"""Reads run folders, as a kill may have left them."""

import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .settings import read_settings

FORMAT_VERSION = 1
# Whatever else a step holds is the objective's.
_NOT_A_TERM = re.compile(
    r"(step|format_version|loss|grad_norm|learning_rate|num_input_tokens_seen|lr-.*|.*_(sec|second|MB))$"
    r"|(throughput|tokens|time|memory|guard)/"
)
_MOST_TERMS = 48  # Each gets a chart.
_GROUPS_SHOWN = 6
Series = dict[int, float]
"""It holds values by step, in order. NaN stands for any value that was not finite."""


class SampledGroup(NamedTuple):
    """It holds a prompt, and each of its replies with the reward and whether it was cut off."""

    prompt: str
    replies: list[tuple[str, float, bool]]


@dataclass
class RunRecord:
    """It holds what could be read from one run's folder."""

    name: str
    rows: dict[int, dict[str, object]] = field(default_factory=dict)
    findings: list[dict[str, object]] = field(default_factory=list)
    rewrite: dict[str, Any] | None = None
    replies: dict[str, dict[int, str]] = field(default_factory=dict)  # To each prompt, by step.
    groups: dict[int, SampledGroup] = field(default_factory=dict)  # By the step that trained on it.
    settings: dict[str, str] | None = None
    damage: list[str] = field(default_factory=list)

    def series(self, name: str, factor: float = 1.0) -> Series:
        return {step: _number(row[name]) * factor for step, row in self.rows.items() if name in row}

    def evaluations(self, term: str = "loss") -> Series:
        before_training = dict(enumerate(self.series(f"initial_eval_{term}").values()))  # Stored with step 1.
        return before_training | self.series(f"eval_{term}")

    def terms(self) -> list[str]:
        """Returns the names of the objective's own metrics, such as DPO's margin."""
        logged = dict.fromkeys(name for row in self.rows.values() for name in row)
        names = dict.fromkeys(re.sub("^(initial_)?eval_", "", name) for name in logged)
        return [name for name in names if not _NOT_A_TERM.match(name)][:_MOST_TERMS]

    def some_groups(self) -> list[tuple[int, SampledGroup]]:
        """Returns the first and the last group with their steps, and a few from between them."""
        groups, gaps = sorted(self.groups.items()), _GROUPS_SHOWN - 1
        places = {n * (len(groups) - 1) // gaps for n in range(_GROUPS_SHOWN)}
        return [group for place, group in enumerate(groups) if place in places]

    def tokens_per_second(self) -> Series:
        return self.series("throughput/tokens_per_sec") or self.series("step_tokens_per_second")

    def tokens_seen(self) -> Series:
        return self.series("tokens/real") or self.series("num_input_tokens_seen")

    def step_seconds(self) -> Series:
        return self.series("time/step") or self.series("step_time_sec")

    def memory(self, whole_run: bool = False) -> tuple[str, Series]:
        """Returns the kind of memory that was logged, and the peak in GB of each step or of the run."""
        name, flat = ("peak", "total_peak") if whole_run else ("step_peak", "step_peak")
        allocated = self.series(f"memory/{name}_allocated_mem") or self.series(
            f"{flat}_memory_allocated_MB", 2**20 / 1e9
        )
        if allocated:
            return "allocated", allocated
        return "resident", self.series(f"memory/{'peak' if whole_run else 'current'}_resident_mem")


def finite(series: Series) -> Series:
    return {step: value for step, value in series.items() if not math.isnan(value)}


def read_runs(folders: list[Path]) -> list[RunRecord]:
    if not folders:
        raise ValueError("Name at least one run folder, such as runs/my-run.")
    names = [folder.resolve().name for folder in folders]
    return [
        _read_run(folder, name if names.count(name) == 1 else str(folder))
        for folder, name in zip(folders, names, strict=True)
    ]


def _read_run(folder: Path, name: str) -> RunRecord:
    if not (folder / "metrics.jsonl").is_file():
        problem = "holds no metrics.jsonl" if folder.is_dir() else "is not a folder"
        raise ValueError(f"{folder} {problem}. Name a run's folder, such as runs/my-run.")
    run = RunRecord(name)
    for record in _records(folder / "metrics.jsonl", run, needs_step=True):
        # A step that was run again after a resume replaces its first attempt.
        run.rows[record["step"]] = record
    run.rows = dict(sorted(run.rows.items()))
    run.findings = _records(folder / "findings.jsonl", run, needs_step=True)
    for record in _records(folder / "samples.jsonl", run, needs_step=True):
        try:
            for sample in record["samples"]:
                run.replies.setdefault(str(sample["prompt"]), {})[record["step"]] = str(sample["reply"])
        except (KeyError, TypeError):
            run.damage.append(f"the samples of step {record['step']} could not be read")
    for record in _records(folder / "replies.jsonl", run, needs_step=True):
        try:
            replies = [(str(x["reply"]), _number(x["reward"]), bool(x["cut_off"])) for x in record["replies"]]
            run.groups[record["step"]] = SampledGroup(str(record["prompt"]), replies)
        except (KeyError, TypeError):
            run.damage.append(f"the replies of step {record['step']} could not be read")
    if (recipe := folder / "recipe.yaml").is_file():
        run.settings = read_settings(recipe)
        if run.settings is None:
            run.damage.append("recipe.yaml could not be read")
    rewrite = next(iter(_records(folder / "rewrite.json", run, needs_step=False)), None)
    if rewrite is not None:
        skipped = rewrite.get("skipped")
        is_pairs = isinstance(skipped, list) and all(isinstance(s, list) and len(s) == 2 for s in skipped)
        if is_pairs and isinstance(rewrite.get("fused"), dict):
            run.rewrite = rewrite
        else:
            run.damage.append("rewrite.json could not be read")
    return run


def _records(path: Path, run: RunRecord, needs_step: bool) -> list[dict[str, Any]]:
    """Returns the objects of a JSON or JSON Lines file. What cannot be read is noted in `run.damage`."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from error
    lines = [
        line for line in (content.splitlines() if path.suffix == ".jsonl" else [content]) if line.strip()
    ]
    records = []
    for line in lines:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if not isinstance(record, dict):
            continue
        if (version := record.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format_version {version!r}, not {FORMAT_VERSION}. Upgrade liger-lightning."
            )
        step = record.get("step")
        if not needs_step or (type(step) is int and 0 <= step < 2**53):
            records.append(record)
    if lost := len(lines) - len(records):
        run.damage.append(f"{lost} {'line' if lost == 1 else 'lines'} of {path.name} could not be read")
    return records


def _number(value: object) -> float:
    # Recipes store a NaN or an infinity as null.
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300:
        return float(value)
    return math.nan
