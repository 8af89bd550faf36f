"""Manages the run folder: who may write to it, and its files."""

import json
import math
import os
import re
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock

from ...rewrite.core.report import Report
from ..config.advice import for_recipe
from ..config.schema import Recipe
from ..config.stored import HEADER, resolved, stored_text
from ..errors import RecipeError
from .atomic import atomically, set_aside, sync
from .checkpoints import Checkpoints, delete_checkpoint, read_header
from .ownership import remove_own, writer_of

FORMAT_VERSION = 1
_LOGS = ("metrics.jsonl", "findings.jsonl")
SAMPLES, REPLIES = "samples.jsonl", "replies.jsonl"
_REWRITE = "rewrite.json"
_IDENTITY = ".run.json"
_RECORD_START = b'{"format_version": '
_EXPORT_IN_RUN = re.compile(r"hf(-ba\d+)?(\.rejected)?|snapshot")
_EXPORT_OF_STEP = re.compile(r"ba\d+(\.rejected)?")


def fresh_name(recipe_path: Path) -> str:
    return f"{recipe_path.stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def evaluation_losses(metrics: list[dict[str, Any]]) -> dict[int, float]:
    return {row["step"]: row["eval_loss"] for row in metrics if row.get("eval_loss") is not None}


class RunFolder:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

        def expand(template: str) -> Path:
            return Path(template.replace("{run_name}", str(recipe.run_name))).expanduser().absolute()

        self.path = expand(recipe.run_dir or "runs/{run_name}")
        saves = expand(recipe.save_folder) if recipe.save_folder else self.path / "checkpoints"
        self.checkpoints, self.final_export = Checkpoints(saves), self.path / "hf"
        self.exports: Path | None = None  # Holds an export for each of several steps, as llm-foundry's does.
        self._logs = [*_LOGS, SAMPLES] if recipe.callbacks.generate_callback else [*_LOGS]
        if "rewards" in (recipe.objective or {}):
            self._logs.append(REPLIES)
        self._lock_files = {self.path / ".lock": "run_dir", saves.resolve() / ".saving.lock": "save_folder"}
        if (export := recipe.callbacks.hf_checkpointer) and (export.save_folder or export.save_interval):
            self.exports = (expand(export.save_folder) if export.save_folder else self.path) / "huggingface"
            self._lock_files[self.exports / ".exporting.lock"] = "callbacks.hf_checkpointer.save_folder"
        self._locks: list[filelock.BaseFileLock] = []

    def export_of(self, step: int) -> Path:
        assert self.exports
        return self.exports / f"ba{step}"

    def link_final_export(self, export: Path) -> None:
        _remove_export(self.final_export)
        if self.final_export.exists():
            set_aside(self.final_export)
        self.final_export.symlink_to(os.path.relpath(export.resolve(), self.path.resolve()))

    @property
    def run_id(self) -> str | None:
        """Returns what tells this run's checkpoints and exports from another's.

        Early releases stored none.
        """
        return self._identity().get("run_id")

    def _identity(self) -> dict[str, str]:
        try:
            return dict(json.loads((self.path / _IDENTITY).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def wrote(self, checkpoint: dict[str, Any]) -> bool:
        """Returns whether this run wrote a checkpoint.

        Where one of them has no id, their settings must agree.
        """
        if checkpoint.get("run_id") and (run_id := self.run_id):
            return checkpoint["run_id"] == run_id
        recipe, keys = resolved(self._recipe), ("seed", "global_train_batch_size", "optimizer", "scheduler")
        return all(checkpoint["signature"][key] == recipe[key] for key in keys)

    def refuse_foreign(self, checkpoint: dict[str, Any]) -> None:
        """Raises if another run wrote the checkpoint, as happens when two runs share a `save_folder`."""
        if not self.wrote(checkpoint):
            raise RecipeError(
                f"{checkpoint['path']} was written by another run than the one in {self.path}. Name that "
                "run's folder, or if this run's checkpoints have moved, add save_folder=FOLDER."
            )

    def find_start(self) -> Path | None:
        """Returns the checkpoint to resume from, if any, and refuses a folder that is not this run's."""
        recipe = self._recipe
        present = [
            name for name in (*self._logs, _REWRITE, "hf", "recipe.yaml") if (self.path / name).exists()
        ]
        for name in present:
            if not (
                self._holds_a_run() and (name in ("hf", "recipe.yaml") or _is_record_file(self.path / name))
            ):
                raise RecipeError(f"{self.path / name} was not written by a run. Choose another `run_dir`.")
        latest = self.checkpoints.latest()
        self._refuse_replacing(latest if recipe.autoresume else None)
        if recipe.autoresume and (latest or not self._holds_a_model()):
            return latest
        if recipe.autoresume:
            raise RecipeError(
                f"{self.path} holds a finished run with no checkpoint. Choose another `run_name`."
            )
        if (present or latest) and not recipe.save_overwrite:
            raise RecipeError(
                f"{self.path if present else self.checkpoints.folder} holds an earlier run. Choose another "
                "`run_name` or folder, continue it with autoresume=true, "
                "or replace it with save_overwrite=true."
            )
        for path in self.checkpoints.by_step().values():
            if path.is_symlink() or not read_header(path):
                raise RecipeError(
                    f"{path} was not written by a run, or is damaged. Move it, or change `save_folder`."
                )
        return None

    def _holds_a_run(self) -> bool:
        stored = self.path / "recipe.yaml"
        return stored.is_file() and stored.read_bytes().startswith(HEADER.strip().encode())

    def _holds_a_model(self) -> bool:
        """Returns whether the run got as far as its final export, or a checkpoint of it was exported."""
        exports = [path for path in _matching(self.path, _EXPORT_IN_RUN) if path.name.startswith("hf")]
        return any(next(path.glob("*config.json"), None) for path in exports)

    def _earlier_exports(self) -> list[Path]:
        """Returns the exports of the run that this folder holds.

        Outside it, they may lie among another run's.
        """
        if not self._holds_a_run():
            return []
        found = _matching(self.path, _EXPORT_IN_RUN) + _matching(self.path / "huggingface", _EXPORT_OF_STEP)
        identity = self._identity()
        is_original = identity.get("path") == str(self.path.resolve())  # A copy names the original's exports.
        if is_original and (elsewhere := identity.get("exports")) and (run_id := self.run_id):
            found += [x for x in _matching(Path(elsewhere), _EXPORT_OF_STEP) if writer_of(x) == run_id]
        return found + [x for x in _matching(self.exports, _EXPORT_OF_STEP) if writer_of(x) is None]

    def _refuse_replacing(self, start: Path | None) -> None:
        """Refuses to replace what this run reads, or another run's exports."""
        recipe, export = self._recipe, self._recipe.callbacks.hf_checkpointer
        exports = sorted(self.exports.glob("ba*")) if self.exports else []
        if (
            exports
            and export
            and not (export.overwrite or recipe.save_overwrite or start or self._is_retry())
        ):
            raise RecipeError(
                f"{exports[0]} is an earlier run's export. Choose another folder, or replace it with "
                "callbacks.hf_checkpointer.overwrite=true."
            )
        doomed = [self.final_export, *exports]
        if start is None:
            doomed += [*self.checkpoints.by_step().values(), *self._earlier_exports()]
        sources = recipe.load_path, recipe.model.pretrained_model_name_or_path, recipe.tokenizer.name
        loaded = (recipe.load_path and read_header(Path(recipe.load_path))) or {}
        others = loaded.get("base_weights_from"), (recipe.objective or {}).get("teacher")
        for source in filter(None, (*sources, recipe.model.pretrained_lora_id_or_path, *others)):
            if any(Path(str(source)).resolve().is_relative_to(path.resolve()) for path in doomed):
                raise RecipeError(
                    f"this run starts from {source}, and would delete it. Choose another `run_dir`."
                )

    def _is_retry(self) -> bool:
        return self._recipe.autoresume and (self.path / "recipe.yaml").exists()

    def open(self, start: Path | None, step: int) -> None:
        """Takes the folders, and forgets whatever was logged after `step`."""
        for path, key in self._lock_files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                (lock := filelock.FileLock(path, timeout=0)).acquire()
            except filelock.Timeout:
                raise RecipeError(
                    f"another run is writing to {path.parent}. Stop it, or choose another `{key}`."
                ) from None
            self._locks.append(lock)
        # Loading a model takes long enough for another run to have come and gone.
        if self.find_start() != start:
            raise RecipeError(f"another run has just written to {self.path}. Start this one again.")
        if start is None:
            self._clear()
        # A run that goes on in a fresh folder, from its `save_folder`, is still the run that saved there.
        run_id = start and ((read_header(start) or {}).get("run_id") or self.run_id)
        identity = {
            "run_id": run_id or secrets.token_hex(8),
            "path": str(self.path.resolve()),
            "exports": self.exports and str(self.exports),
        }
        self._write(_IDENTITY, _to_json(identity) + "\n")
        self._write("recipe.yaml", stored_text(self._recipe))
        for name in self._logs:
            self._write(name, "".join(json.dumps(record) + "\n" for record in self.records(name, step)))

    def _clear(self) -> None:
        """Removes what an earlier run wrote, and nothing else."""
        for path in self.checkpoints.by_step().values():
            delete_checkpoint(path)
        for path in self._earlier_exports():
            _remove_export(path)
        for name in (*_LOGS, SAMPLES, REPLIES, _REWRITE):
            if _is_record_file(self.path / name):
                (self.path / name).unlink()

    def close(self) -> None:
        while self._locks:
            lock = self._locks.pop()
            Path(lock.lock_file).unlink(missing_ok=True)  # While it is held, so that it is nobody else's.
            lock.release()

    def records(self, name: str, through: float = math.inf) -> list[dict[str, Any]]:
        """Returns a log's records, up to a step."""
        path, kept = self.path / name, []
        for line in path.read_text(errors="replace").splitlines() if path.exists() else []:
            try:
                record = json.loads(line)
            except ValueError:  # Torn by a kill.
                continue
            if record["step"] <= through:
                kept.append(record)
        return kept

    def _write(self, name: str, text: str) -> None:
        with atomically(self.path / name) as partial:
            partial.write_text(text, encoding="utf-8")

    def append(self, name: str, record: Mapping[str, object]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(_to_json(record) + "\n")

    def amend(self, name: str, step: int, values: Mapping[str, object]) -> None:
        """Adds to a step's record whichever of the values it lacks."""
        records = ({**x, **values, **x} if x["step"] == step else x for x in self.records(name))
        self._write(name, "".join(_to_json(record) + "\n" for record in records))

    def write_rewrite(self, report: Report | None) -> None:
        record: dict[str, object] = {"backend": None, "fused": {}, "skipped": [], "ran": {}}
        if report is not None:
            record = {name: getattr(report, name) for name in record}
            record["first_step"] = report._first_step and for_recipe(report._first_step)
            record["skipped"] = [(path, for_recipe(reason)) for path, reason in report.skipped]
        self._write(_REWRITE, _to_json(record) + "\n")

    def sync_logs(self) -> None:
        for name in self._logs:
            sync(self.path / name)


def _is_record_file(path: Path) -> bool:
    """Returns whether a file starts as those that a run logs to. It may be empty, or torn by a kill."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _RECORD_START.startswith(file.read(len(_RECORD_START)))


def _matching(folder: Path | None, pattern: re.Pattern[str]) -> list[Path]:
    return sorted(path for path in folder.glob("*") if pattern.fullmatch(path.name)) if folder else []


def _remove_export(path: Path) -> None:
    """Removes an export's own files, or the link that a run made to its last export."""
    if not path.is_symlink():
        remove_own(path)
    elif path.readlink().match("huggingface/ba*"):
        path.unlink()


def _to_json(record: Mapping[str, object]) -> str:
    """Returns a record as JSON, with null for NaN and infinity, which JSON lacks."""
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
    return json.dumps({"format_version": FORMAT_VERSION, **finite})
