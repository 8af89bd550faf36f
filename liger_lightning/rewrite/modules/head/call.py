"""This module keeps a call of the head whose logits were not built, so that it can be finished later."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from ...._compat.tensors import assert_on_device, version_of
from ....ops._chunked_head import linear
from ....ops._criterion import Criterion
from ....ops._precision import matmul_dtype
from ....ops._scores import Scores, score
from ...core.optimizer_steps import optimizer_steps
from .embedding import Tie

Task = Callable[[Tensor, Tensor, Tensor | None], Tensor]
_AUDITED_ROWS, _AUDITED_CLASSES = 128, 8192


class HeadCall:
    """It holds the inputs of one call of the head, and knows whether the weight is still the same."""

    def __init__(
        self,
        head: nn.Module,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        backend: str,
        count: int | None,
        tie: Tie | None = None,
    ) -> None:
        self.head: nn.Module | None = head  # It has its wrappers, and is None once the forward has ended.
        self.hidden, self.weight, self.bias = hidden, weight, bias
        self.parameters = [weight] if bias is None else [weight, bias]
        self.backend = backend
        self.tie = tie
        self.count = count  # The model's own loss will score this many targets, if that is known.
        self.dtype = matmul_dtype(hidden)
        self.stepped = self.accumulates = False
        self.versions = self._versions()
        # A hand-written update through `.data` shows neither in the version nor in an optimizer's hook.
        self.first_column = weight.detach()[:, 0].clone()
        self.built_for: str | None = None  # This operation needed real logits.
        self.causes: dict[str, bool] | None = None  # These are the slow paths of the step that made it.
        self.audit: Callable[..., None] | None = None
        self.scored: tuple[Tensor, Criterion, Scores] | None = None
        optimizer_steps().listeners.add(self)

    def on_step(self, updated: set[int]) -> None:
        self.stepped |= any(id(x) in updated and x.requires_grad for x in self.parameters)

    def _versions(self) -> list[int]:
        return [version_of(x) for x in (self.hidden, *self.parameters) if not x.is_inference()]

    def is_fresh(self) -> bool:
        if self.stepped or self.versions != self._versions():
            return False
        if not all(x.numel() and x.untyped_storage().size() for x in self.parameters):
            return False
        return torch.allclose(self.weight.detach()[:, 0], self.first_column, rtol=0, atol=0, equal_nan=True)

    def run(self, task: Task) -> Tensor:
        """Calls `task(hidden, weight, bias)` in the precision of the first call."""

        def cast_task(hidden: Tensor) -> Tensor:
            mixed = self.dtype != self.weight.dtype or self.dtype != self.hidden.dtype
            with torch.autocast(
                self.hidden.device.type, self.dtype if mixed else None, mixed, cache_enabled=False
            ):
                # This is the first call's weight, whose storage FSDP fills again. In mixed precision, FSDP1
                # reduces the gradient of no later call's.
                return task(hidden, self.weight, self.bias)

        if self.head is not None:
            # The module is called, since only then does FSDP gather the weight and hook its gradient.
            return self.head(self.hidden, liger_task=cast_task)
        if not self.is_fresh():
            raise RuntimeError(
                "The fused loss did not build these logits, and the head's weight has since changed or been "
                "resharded. Use them before the optimizer steps, or pass keep_logits=True."
            )
        return cast_task(self.hidden)

    def logits(self) -> Tensor:
        with torch.no_grad():
            return self.run(linear).detach()

    def score(self, pick: Callable[[Tensor], Tensor], target: Tensor, criterion: Criterion) -> Scores:
        """Returns the loss of the rows that `pick` takes from the hidden states."""
        count, self.count = self.count if criterion.ignore_index == -100 else None, None
        if count is not None:
            assert_on_device(
                (target != -100).sum() <= count, "The model scores more targets than its labels hold."
            )
        results = []

        def task(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            if self.audit is not None:
                self._audit(pick(hidden), weight, bias, target, criterion)
            adds = self.accumulates and weight.is_leaf and weight.grad is not None
            weight = weight if self.tie is None else self.tie.head_weight(weight)
            results.append(
                score(
                    pick(hidden), weight, bias, target, criterion, self.backend, True, count, accumulates=adds
                )
            )
            return results[0].loss

        loss = self.run(task)
        return results[0]._replace(loss=loss)

    def _audit(
        self, rows: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, criterion: Criterion
    ) -> None:
        assert self.audit is not None
        rows, target = rows[:_AUDITED_ROWS], target[:_AUDITED_ROWS]
        each = replace(criterion, reduction="none")
        # A gradient of the whole weight, twice over and in fp32, may be more than the card has to spare.
        weight, bias = weight[:_AUDITED_CLASSES], None if bias is None else bias[:_AUDITED_CLASSES]
        target = torch.where(target == each.ignore_index, target, target % len(weight))
        if each.class_weight is None:
            self.audit(
                [],
                lambda x, w, b: score(x, w, b, target, each, self.backend, False).loss,
                lambda *inputs: each.definition(linear(*inputs), target),
                *(rows, weight, bias),
            )

    def close(self) -> None:
        self.head = self.count = self.tie = self.audit = None
