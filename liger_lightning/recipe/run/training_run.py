"""Takes one run through its steps, evaluations and saves. Each trainer drives it from its own loop."""

import math
import shlex
from collections.abc import Mapping
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.amp import GradScaler

from ..._compat.transfers import Readout
from ...monitor.callbacks import GuardBase, Monitor
from ...rewrite.core.report import Report
from ..config.advice import for_recipe
from ..data.feed import Batch
from ..errors import RecipeError, first_line
from ..export import snapshot
from ..export.companions import generation_config
from ..export.exporter import Exporter
from ..model.fingerprint import fingerprint
from ..model.forward import activations_on_host
from ..model.placed import PlacedModel
from ..objectives.base import GlobalBatch
from ..objectives.grpo.reward_functions import RewardError, SamplingError
from ..plan import Plan
from ..storage.run_folder import REPLIES, SAMPLES, RunFolder, evaluation_losses
from .evaluation import Evaluation
from .exporting import ExportScheduler
from .loggers import LOSS
from .means import MeanTracker, PendingMeans
from .monitors import build_monitors
from .optimizers import build_optimizer, set_rate
from .resume import refuse_other_frozen_weights, signature
from .sampled_batches import SampledBatches
from .samples import ReplySampler
from .saving import CheckpointSaver, SavePolicy
from .shared_rows import RowSharing
from .starting_weights import describe_start
from .step_log import StepLog
from .stopping import EarlyStopping, StopSignals


class TrainingRun:
    def __init__(self, plan: Plan, trainee: PlacedModel, folder: RunFolder, progress: dict | None) -> None:
        recipe, schedule, callbacks = plan.recipe, plan.schedule, plan.recipe.callbacks
        self.plan, self.model, self.folder = plan, trainee.module, folder
        self.optimizer = build_optimizer(
            recipe.optimizer, recipe.algorithms.gradient_clipping, self.model, lambda: self.step
        )
        # While the GPU is busy with the update. Lightning would hold them through the next forward pass.
        self.optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())
        self.optimizer._after_norm = (self._send_step,)
        self.first_step = self.step = 0

        console = schedule.every(
            recipe.log_to_console and recipe.console_log_interval, "console_log_interval"
        )
        self.step_log = StepLog(recipe, folder, plan.ranks.is_main, console)
        evaluations = schedule.every(recipe.eval_interval, "eval_interval")
        self.evaluation = Evaluation(plan.batching, evaluations, recipe.eval_first, recipe.objective is None)
        self.signals, self._patience = StopSignals(plan.ranks.is_main), None
        if stopper := callbacks.early_stopper:
            self._patience = EarlyStopping(
                stopper, schedule.span(stopper.patience, "callbacks.early_stopper.patience")
            )
        saves = schedule.every(recipe.save_interval, "save_interval")
        policy = SavePolicy(saves, recipe.save_num_checkpoints_to_keep, saves_each_best=bool(stopper))
        self._saving = CheckpointSaver(folder, policy, trainee, self.optimizer, self._state)
        self._sampler = self._exporting = None
        if generate := callbacks.generate_callback:
            generation = generation_config(plan.model, plan.tokenizer, plan.train)
            self._samples_due = schedule.every(generate.interval, "callbacks.generate_callback.interval")
            self._sampler = ReplySampler(generate, plan.tokenizer, generation, trainee, recipe.seed)
        if plan.export and (export := callbacks.hf_checkpointer):
            exporter = Exporter(plan.export, plan.model, plan.train, trainee, folder.path / snapshot.FOLDER)
            exports = schedule.every(export.save_interval, "callbacks.hf_checkpointer.save_interval")
            self._exporting = ExportScheduler(
                exporter, exports, folder, self._saving, self.signals, plan.ranks, self._facts
            )

        self.sampled = SampledBatches(plan, self.model) if plan.samples_replies else None
        self.liger: Any = None
        self._sharing = RowSharing(self.model, plan.ranks) if plan.ranks.per_row > 1 else None
        self._has_replayed = False
        plan.objective.context.isolates = self._isolates
        self._frozen = plan.objective.context.fingerprints | {"model": fingerprint(trainee)}
        self._monitors: list[Monitor] = []
        self._monitor_states: dict[str, Any] = {}
        self._scaler: GradScaler | None = None
        self._scaler_state: dict[str, float] | None = None
        self._means = MeanTracker()
        self._sent: tuple[PendingMeans, Readout] | None = None
        self.owes_evaluation = False  # The run stopped in the evaluation after the step that it resumes.
        self._must_stop = False  # A signal has reached some rank.
        if progress:  # This comes after the exporter has scored the model as it started.
            trainee.load(progress["weights"], progress["path"])
            self._resume(progress)

    def _resume(self, progress: dict[str, Any]) -> None:
        refuse_other_frozen_weights(progress, self._frozen, self.plan.model)
        self.first_step = self.step = progress["step"]
        self._monitor_states, self._scaler_state = progress["monitors"], progress["scaler"]
        self._saving.restore(progress)
        if self.sampled:
            self.sampled.load_state_dict(progress["sampled"])
        if progress["is_own"]:
            rows = self.plan.ranks.on_main(lambda: self.folder.records("metrics.jsonl", self.step))
            self._saving.losses = evaluation_losses(rows)
            for row in rows if self._patience else ():
                self._observe(row["step"], row)
            if self.sampled and self.evaluation.is_due(self.step):
                self.owes_evaluation = any(x["step"] == self.step and "eval_loss" not in x for x in rows)
        if progress["weights_only"] and not self.is_finished:
            raise RecipeError(
                f"{progress['path']} was kept for an export, and has no optimizer state to train on with. "
                "Put `max_duration` back, or start a new run: set `load_path` and `load_weights_only: true`."
            )

    @property
    def ends_early(self) -> bool:
        return bool(self._patience and self._patience.has_run_out)

    @property
    def is_finished(self) -> bool:
        return self.ends_early or self.step >= self.plan.schedule.steps

    @property
    def starts_with_evaluation(self) -> bool:
        return self.owes_evaluation if self.step else self.evaluation.is_due(0)

    def catch_up(self) -> None:
        """Finishes the step whose evaluation was owed, if any. Call it after the opening evaluation."""
        if self.owes_evaluation:
            self.owes_evaluation = False
            self.step_log.amend_step(self.step)
            self._saving.prune(self.step)
            self.show_step(catching_up=True)

    def _observe(self, step: int, record: Mapping[str, float | None]) -> None:
        if self._patience and step:
            self._patience.observe(step, record)

    def monitors(self, adapter: ModuleType) -> list[Monitor]:
        """Returns the monitors, whose totals carry on from the checkpoint that this run resumed."""
        recipe = self.plan.recipe
        # What a checkpoint has learnt is unknown, and an objective's loss is no cross-entropy.
        pretrained = None if recipe.load_path or self.step else recipe.model.pretrained
        self._monitors = build_monitors(recipe.callbacks, adapter, False if recipe.objective else pretrained)
        for monitor in self._monitors:
            monitor._ranks_per_batch, monitor._reword = self.plan.ranks.per_row, for_recipe
            self.step_log.findings = getattr(monitor, "findings", self.step_log.findings)
            if (state := self._monitor_states.get(type(monitor).__name__)) is not None:
                monitor.load_state_dict(state)
        return self._monitors

    def rewrite(self, adapter: ModuleType) -> Any:
        """Returns the trainer's `Liger`, for a recipe that has it on."""
        self.liger = adapter.Liger(**self.plan.liger or {})
        self.liger._reword = for_recipe
        return self.liger

    def _isolates(self) -> bool:
        report = self.liger and self.liger.report
        return bool(report and report.fused.get("unpad"))

    def loss(self, batch: Batch, training: bool) -> torch.Tensor:
        """Returns the microbatch's mean, which is also counted towards the step's or the evaluation's."""
        placement, weight = self.plan.placement, batch["supervised"].sum()
        if self._sharing:
            self._sharing.turn_on(self.liger.report)
        means, global_batch = (
            (self._means, self._global_batch)
            if training
            else (self.evaluation.means, self.evaluation.global_batch)
        )
        with activations_on_host(placement.ranks.device) if placement.offloads_activations else nullcontext():
            objective = self.plan.objective
            try:
                outcome = (objective.loss if training else objective.held_out_loss)(
                    self.model, batch, global_batch
                )
            except SamplingError as error:
                if self.step > self.first_step:
                    self._record_step()
                raise self._saved_after(error) from None
        for name, mean in outcome.terms.items():
            means.add(name, mean, outcome.counts[name] * (weight > 0))
        means.add("loss", outcome.loss, weight)
        if training and self.plan.model.settings.trains_tower and not outcome.loss.requires_grad:
            # Only the tower trains, and these rows have no image. The trainer still makes a backward pass.
            return outcome.loss + 0 * next(x for x in self.model.parameters() if x.requires_grad).sum()
        return outcome.loss

    @property
    def step_weight(self) -> int:
        """Returns how many items the step's loss is a mean over."""
        replies = self.plan.objective.keys.generations if self.sampled else 1
        return replies * int(self.plan.train.row_weights(self._global_batch.rows).sum())

    def _saved_after(self, error: SamplingError) -> RecipeError:
        if not isinstance(error, RewardError):  # The weights may have diverged, so older checkpoints stay.
            return RecipeError(f"{error} The run is saved in {self._saving.save(self.step, prunes=False)}.")
        return RecipeError(
            f"{error} The run is saved in {self._saving.save(self.step)}. "
            f"Mend the function, and add to the command: {self._to_continue}"
        )

    @property
    def _to_continue(self) -> str:
        return f"{shlex.quote(f'run_name={self.plan.recipe.run_name}')} autoresume=true"

    def start(self, scaler: GradScaler | None) -> None:
        """Starts the run. Call it once the trainer has set its own signal handlers."""
        self._scaler = scaler
        if scaler is not None and scaler.is_enabled() and self._scaler_state:
            scaler.load_state_dict(self._scaler_state)
        self.signals.listen()
        self.step_log.start(self.step)

    def begin_step(self) -> None:
        """Starts the next step. If its replies are sampled, `sampled` then has its batch."""
        try:
            totals = self.sampled and self.sampled.begin(self.step + 1)
        except SamplingError as error:
            raise self._saved_after(error) from None
        self.step += 1
        rate = self.plan.schedule.learning_rate(self.step)
        self.step_log.note({"learning_rate": rate})
        set_rate(self.optimizer, rate)
        if self.plan.recipe.callbacks.lr_monitor:
            name, groups = type(self.optimizer).__name__, self.optimizer.param_groups
            self.step_log.note({f"lr-{name}/group{n}": group["lr"] for n, group in enumerate(groups)})
        self._global_batch = GlobalBatch(self.plan.train, self.plan.batching.step_rows(self.step), totals)
        for monitor in self._monitors:
            if self.sampled and isinstance(monitor, GuardBase):
                monitor._instrument.check_rewards(self.sampled.equal_steps, self.sampled.masked_steps)

    def seed_step(self) -> None:
        """Seeds dropout and noise by the step alone, so a checkpoint needs no random state."""
        entropy = [self.plan.recipe.seed, self.step, self.plan.ranks.rank]
        seed, device = int(np.random.SeedSequence(entropy).generate_state(1)[0]), self.plan.ranks.device
        # Not torch.manual_seed, which records a stack trace for every kind of device that is absent.
        (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        ).manual_seed(seed)

    def end_evaluation(self) -> None:
        means = self.plan.objective.held_out_means(self.evaluation.end())
        recorded = {f"{'' if self.step else 'initial_'}eval_{name}": x for name, x in means.items()}
        self.step_log.note(recorded, self.evaluation.for_loggers(means))
        if not self.step:
            self.step_log.send_to_loggers(0)
        shown = "reward" if "reward" in means else "loss"
        self.step_log.say(f"step {self.step}: held-out {shown} {means[shown]:.4f}")
        self._observe(self.step, {f"eval_{name}": mean for name, mean in means.items()})
        if self.step and math.isfinite(means["loss"]):
            self._saving.losses[self.step] = means["loss"]
        self._must_stop = self.plan.ranks.any(self.signals.asked)  # Evaluations can be long.

    def _send_step(self, norm: torch.Tensor) -> None:
        """Sends the step's numbers to the host ahead of the update, so the trainer need not wait."""
        self._sent = self._means.send(self.plan.ranks, self.signals.asked), Readout(norm)

    def measure_step(self) -> None:
        """Records the step's loss and terms over all ranks. Call it after the update."""
        if self._sent is None:  # fp16 overflowed, and the scaler skipped the update.
            self._send_step(torch.tensor(math.inf))
        assert self._sent is not None
        (totals, sent_norm), self._sent = self._sent, None
        (means, self._must_stop), norm = totals.read(), sent_norm.read()
        loss, self.plan.objective.context.steps_done = means.pop("loss"), self.step
        if self.sampled:
            means = self.sampled.end(self.step) | means
        self.step_log.note({"loss": loss}, {LOSS: loss})
        self.step_log.note({"grad_norm": norm})
        self.step_log.note(means, {f"metrics/train/{name}": mean for name, mean in means.items()})
        self._observe(self.step, self.step_log.record)

    def finish_step(self) -> None:
        """Records the step and then saves, so that no saved step lacks its row. Call it after evaluation."""
        self._record_step()
        self._saving.after_step(self.step, self.ends_early)
        if self._must_stop:
            raise self.signals.ending(
                f"after step {self.step}, and saved to {self._saving.save(self.step)}. "
                f"To continue, add to the command: {self._to_continue}"
            )
        self.show_step()

    def _record_step(self) -> None:
        self.step_log.write_step(self.step)
        self._record_rewrite(self.liger and self.liger.report)
        if self.sampled and self.plan.ranks.is_main and (record := self.sampled.shown(self.step)):
            self.folder.append(REPLIES, record)

    def _record_rewrite(self, report: Report | None) -> None:
        """Writes rewrite.json after the first step, and again after the first that CUDA graphs replay."""
        replays = bool(report and "graphs" in report.ran)
        is_first_replay = replays and not self._has_replayed
        if self.plan.ranks.is_main and (self.step == self.first_step + 1 or is_first_replay):
            self.folder.write_rewrite(report)
        self._has_replayed |= replays

    def show_step(self, catching_up: bool = False) -> None:
        """Makes the step's samples and export, if they are due.

        A resumed run makes those that a stop cut off.
        """
        ranks, step = self.plan.ranks, self.step
        if self._sampler and (self._samples_due.is_due(step) or self.ends_early):
            taken = (
                ranks.on_main(lambda: [row["step"] for row in self.folder.records(SAMPLES)])
                if catching_up
                else []
            )
            if step not in taken:
                self._take_samples(self._sampler)
        if (
            self._exporting
            and not self.is_finished
            and (line := self._exporting.after_step(step, catching_up))
        ):
            self.step_log.say(line)

    def _take_samples(self, sampler: ReplySampler) -> None:
        def sample() -> list[dict[str, str]]:
            try:
                return sampler.sample()
            except (ValueError, TypeError, AttributeError, IndexError, torch.OutOfMemoryError) as error:
                raise RecipeError(f"`callbacks.generate_callback` failed ({first_line(error)}).") from error

        try:
            samples = sample() if self.plan.placement.is_sharded else self.plan.ranks.on_main(sample)
        except RecipeError as error:
            raise RecipeError(
                f"{error} The run is saved in {self._saving.save(self.step)}. "
                "Mend or remove the callback, and add autoresume=true."
            ) from error
        if self.plan.ranks.is_main:
            self.folder.append(SAMPLES, {"step": self.step, "samples": samples})

    def end(self) -> None:
        """Frees the optimizer's state and exports, after the last step."""
        self.optimizer.state.clear()
        self.optimizer.zero_grad()
        if self._patience and self.ends_early:
            self.step_log.say(
                f"Stopped early after step {self.step}: no gain since step {self._patience.best_step}"
            )
        if self._exporting:
            self.step_log.say(self._exporting.at_end(self.step))
        best = self.plan.ranks.on_main(lambda: self.folder.checkpoints.best(self._saving.losses))
        if best not in (None, self.step):
            command = f"liger-lightning export {shlex.quote(str(self.folder.path))} --step best"
            merit = "highest held-out reward" if self.sampled else "lowest held-out loss"
            self.step_log.say(f"The checkpoint of step {best} has the {merit}. To export it: {command}")

    def _facts(self, step: int) -> dict[str, object]:
        return self.plan.facts(step, self._saving.losses.get(step))

    def _state(self) -> dict[str, object]:
        """Returns what a checkpoint holds beside weights and the optimizer's state."""
        monitors = {type(monitor).__name__: monitor.state_dict() for monitor in self._monitors}
        return {
            "signature": signature(self.plan),
            "frozen": self._frozen,
            **describe_start(self.plan.model),
            "monitors": self._monitor_states | monitors,
            "scaler": self._scaler.state_dict() if self._scaler is not None else self._scaler_state,
        } | ({"sampled": self.sampled.state_dict(self.step)} if self.sampled else {})

    def close(self) -> None:
        self.signals.close()
        self.step_log.close()
