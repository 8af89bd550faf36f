"""Asks DDP's reducer whether it has averaged the gradients, by a private name."""

from torch.nn.parallel import DistributedDataParallel


def awaits_gradients(ddp: DistributedDataParallel) -> bool:
    """Returns whether a backward pass has given it only some of its gradients."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return True
    return False
