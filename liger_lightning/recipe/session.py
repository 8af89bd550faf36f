"""One run's state from step to step. Each trainer drives it from its own loop."""

import math
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tqdm

from .checkpoints import trained_weights
from .data.feed import Batch
from .errors import RecipeError, Terminated
from .forward import mean_loss
from .fsdp import ShardedModel
from .optimizers import build_optimizer
from .pieces import whole
from .plan import Plan
from .resume import signature
from .run_folder import RunFolder


class Batches:
    """A loader that holds the whole run, so that a trainer sees one epoch however many there are."""

    def __init__(self, make: Callable[[int], Batch], count: int) -> None:
        self._make, self._count = lru_cache(maxsize=1)(make), count
        self._next = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Batch]:
        for index in range(self._count):
            self._next = index + 1
            yield dict(self._make(index))  # A copy, since a trainer moves a batch to the device in place.

    def prepare_next(self) -> None:
        """Collate the next batch now, while the GPU is busy."""
        if self._next < self._count:
            self._make(self._next)


class Session:
    def __init__(
        self,
        plan: Plan,
        model: torch.nn.Module,
        sharded: ShardedModel | None,
        folder: RunFolder,
        progress: dict | None,
    ) -> None:
        self.plan, self.model, self.sharded, self.folder = plan, model, sharded, folder
        self.optimizer = build_optimizer(plan.recipe, model)
        self.first_step = self.step = progress["step"] if progress else 0
        self._scaler_state = progress["scaler"] if progress else None
        if progress and sharded:
            sharded.load_optimizer(self.optimizer, progress["optimizer"])
        elif progress:
            saved = progress["optimizer"].items()
            state = {number: {key: whole(value) for key, value in entry.items()} for number, entry in saved}
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        # The runner sets these: its Liger, its TrainingGuard and its gradient scaler.
        self.liger: Any = None
        self.guard: Any = None
        self._monitors: list[Any] = []
        self._monitor_states = progress["monitors"] if progress else {}
        self._scaler: Any = None
        self._record: dict[str, Any] = {}
        # Summed loss and supervised tokens, of the step and of the evaluation in progress.
        self._sums = torch.zeros(2, 2, dtype=torch.float64, device=plan.ranks.device)
        self._findings_written = 0
        self._stop_asked = self._stopping = False  # On this rank; on any rank.
        self._bar: tqdm.tqdm | None = None
        self._old_handler = signal.getsignal(signal.SIGTERM)

    def adopt(self, monitors: list[Any]) -> None:
        """Their totals go into checkpoints, and carry on from the one that this run resumed."""
        self._monitors = monitors
        for monitor in monitors:
            if (state := self._monitor_states.get(type(monitor).__name__)) is not None:
                monitor.load_state_dict(state)

    def step_rows(self, step: int) -> np.ndarray:
        """This rank's share."""
        ranks = self.plan.ranks
        return self.plan.train.rows(step, self.plan.recipe.global_train_batch_size)[ranks.rank :: ranks.count]

    def eval_batches(self) -> Batches:
        plan, feed = self.plan, self.plan.eval
        assert feed is not None
        size = (plan.recipe.device_eval_batch_size or plan.microbatch) * plan.ranks.count
        count, limit = feed.steps_per_epoch(size), plan.recipe.eval_subset_num_batches
        return Batches(
            lambda index: feed.collate(feed.rows(index + 1, size)[plan.ranks.rank :: plan.ranks.count]),
            count if limit < 0 else min(count, limit),
        )

    @property
    def evaluates_first(self) -> bool:
        return self.plan.eval is not None and self.plan.recipe.eval_first and self.step == 0

    def loss(self, batch: Batch) -> torch.Tensor:
        report = self.liger and self.liger.report
        isolates = bool(report and report.fused.get("unpad"))
        return mean_loss(self.model, batch, isolates, self.plan.ranks if self.sharded else None)

    def start(self, scaler: Any) -> None:
        """Call once the trainer has set its own signal handlers, which would stop without saving."""
        self._scaler = scaler
        if scaler is not None and scaler.is_enabled() and self._scaler_state:
            scaler.load_state_dict(self._scaler_state)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._ask_to_stop)
        hidden = not (self.plan.recipe.progress_bar and self.plan.ranks.is_main)
        self._bar = tqdm.tqdm(
            desc="Training",
            total=self.plan.schedule.steps,
            initial=self.step,
            unit="step",
            disable=hidden,
            mininterval=0.1 if sys.stderr.isatty() else 10,
        )

    def _ask_to_stop(self, *_: object) -> None:
        self._stop_asked = True

    def begin_step(self) -> None:
        self.step += 1
        self._record["learning_rate"] = self.plan.schedule.learning_rate(self.step)
        for group in self.optimizer.param_groups:
            group["lr"] = self._record["learning_rate"]
        self.optimizer.grad_norm = None
        self._sums[0].zero_()

    def seed_step(self) -> None:
        """Dropout and noise depend on the step alone, so a checkpoint needs no random state."""
        entropy = [self.plan.recipe.seed, self.step, self.plan.ranks.rank]
        seed, device = int(np.random.SeedSequence(entropy).generate_state(1)[0]), self.plan.ranks.device
        # Not torch.manual_seed, which records a stack trace for every kind of device that is absent.
        (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        ).manual_seed(seed)

    def count(self, loss: torch.Tensor, batch: Batch, training: bool) -> None:
        supervised = batch["supervised"].sum().double()
        self._sums[0 if training else 1] += torch.stack([loss.detach().double() * supervised, supervised])

    def note(self, metrics: Mapping[str, Any]) -> None:
        self._record.update({name: float(value) for name, value in metrics.items()})

    def end_evaluation(self) -> dict[str, float]:
        """The metrics for the trainer's loggers, under llm-foundry's names."""
        total, count = self.plan.ranks.total(self._sums[1])
        self._sums[1].zero_()
        loss = self._record["eval_loss" if self.step else "initial_eval_loss"] = total / count
        self.say(f"step {self.step}: held-out loss {loss:.4f}")
        perplexity = math.exp(min(loss, 700))
        return {"metrics/eval/LanguageCrossEntropy": loss, "metrics/eval/LanguagePerplexity": perplexity}

    def measure_step(self) -> dict[str, float]:
        """After the update: the step's loss over all ranks, and its gradient norm."""
        total, count, stops = self.plan.ranks.total(
            torch.cat([self._sums[0], self._sums.new_tensor([self._stop_asked])])
        )
        self._stopping = stops > 0
        # None where fp16 overflowed and the scaler skipped the update.
        norm = math.inf if self.optimizer.grad_norm is None else float(self.optimizer.grad_norm)
        measured = {"loss": total / count, "grad_norm": norm}
        self._record = measured | self._record
        return measured

    def finish_step(self) -> None:
        """After evaluation and logging: record the step, then save, so that no saved step lacks its row."""
        schedule, record, self._record = self.plan.schedule, self._record, {}
        if self.plan.ranks.is_main:
            self.folder.append("metrics.jsonl", {"step": self.step, **record})
            if self.step == self.first_step + 1:
                self.folder.write_rewrite(self.liger and self.liger.report)
        self._write_findings()
        assert self._bar is not None
        self._bar.set_postfix(loss=f"{record['loss']:.4f}", refresh=False)
        self._bar.update()
        if schedule.logs(self.step):
            self.say(
                f"step {self.step}/{schedule.steps}: loss {record['loss']:.4f}, "
                f"grad norm {record['grad_norm']:.3g}, rate {record['learning_rate']:.3g}"
            )
        if self._stopping or schedule.saves(self.step):
            path = self._save()
            if self._stopping:
                raise Terminated(
                    f"stopped by SIGTERM after step {self.step}, and saved to {path}. "
                    f"To continue, add to the command: run_name={self.plan.recipe.run_name} autoresume=true"
                )

    def _save(self) -> Path:
        ranks, sharded, checkpoints = self.plan.ranks, self.sharded, self.folder.checkpoints
        if not (sharded.is_finite() if sharded else ranks.on_main(self._is_finite)):
            raise RecipeError(
                f"the weights are not finite after step {self.step}, so they were not saved. "
                "Lower `optimizer.lr`."
            )
        ranks.on_main(self.folder.sync_logs)
        state = {
            "signature": signature(self.plan),
            "monitors": {type(monitor).__name__: monitor.state_dict() for monitor in self._monitors},
            "scaler": self._scaler.state_dict() if self._scaler is not None else None,
        }
        config = self.plan.recipe.fsdp_config
        if sharded and config and config.state_dict_type == "sharded":
            own = partial(sharded.own_state, self.optimizer)
            return checkpoints.save_shards(self.step, state, own, ranks, self.plan.shards)
        if sharded:
            state |= sharded.whole_state(self.optimizer)
        else:
            state |= {
                "weights": trained_weights(self.model),
                "optimizer": self.optimizer.state_dict()["state"],
            }
        return ranks.on_main(lambda: checkpoints.save(self.step, state))

    def _is_finite(self) -> bool:
        return bool(
            torch.stack([value.isfinite().all() for value in trained_weights(self.model).values()]).all()
        )

    def _write_findings(self) -> None:
        if self.guard is not None and self.plan.ranks.is_main:
            for finding in self.guard.findings[self._findings_written :]:
                self.folder.append("findings.jsonl", finding)
                self._findings_written += 1

    def say(self, line: str) -> None:
        if self.plan.ranks.is_main:
            tqdm.tqdm.write(line)
            sys.stdout.flush()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._old_handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._old_handler)
        self._write_findings()
