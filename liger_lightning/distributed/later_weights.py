"""Refuses a step on weights that began to train after the model was sharded, since no rank sums those."""

import weakref

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook


def refuse_later_weights(root: nn.Module, averaged: list[nn.Parameter]) -> None:
    """`averaged` has the trained weights of `root` that are not FSDP's. The check ends with the model."""
    model, checked = weakref.ref(root), set(map(id, averaged))

    def check(optimizer: Optimizer, *_: object) -> None:
        weights: list[Tensor] = [x for group in optimizer.param_groups for x in group["params"]]
        new = {
            id(x) for x in weights if id(x) not in checked and x.grad is not None and type(x) is not DTensor
        }
        if new and (sharded := model()) is not None:
            for name, weight in sharded.named_parameters():
                if id(weight) in new:
                    raise RuntimeError(
                        f"{name} was added or unfrozen after the model was sharded, so its gradient is not "
                        "averaged over the ranks. Add adapters, resize and unfreeze before sharding."
                    )
            checked.update(new)  # These are another model's.

    weakref.finalize(root, register_optimizer_step_pre_hook(check).remove)
