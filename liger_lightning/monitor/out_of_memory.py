"""Says what filled the card, and which setting would help."""

import torch

from . import exchange
from .instrument import FitInfo

HEADING = "What filled the memory"
_RARER_REMEDIES = {
    "reserved but unused": "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
    "in other tensors": "free what the script put on the card before the fit",
    "outside PyTorch": "look for other processes on this card",
}


def is_unexplained(error: BaseException | None) -> bool:
    # The CPU's allocator raises a plain RuntimeError.
    is_out_of_memory = isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
    return is_out_of_memory and HEADING not in str(error)


def explanation(parts: dict[str, int], fit: FitInfo, evaluating: bool) -> str:
    """Returns the text to add to the error. `parts` has the bytes of each thing that holds memory."""
    lines = [f"{HEADING} of rank {exchange.rank()} ({fit.device}):"]
    lines += [
        f"  {name:<26}{size / 1e9:8.3f} GB" for name, size in sorted(parts.items(), key=lambda p: -p[1])
    ]

    activations = (
        "Evaluation ran out: make its batches smaller."
        if evaluating
        else f"For activations: {fit.smaller_batch}, shorten the sequences, or use Liger with "
        'recompute="mlp" or "full".'
    )
    state = parts["weights"] + parts["gradients"] + parts["optimizer state"]
    remedies = [
        (sum(size for name, size in parts.items() if name.startswith("activations")), activations),
        (state, f"For weights, gradients and optimizer state: {fit.shard}, or train LoRA adapters."),
    ]
    remedies += [
        (size, f"For memory {name}: {_RARER_REMEDIES[name]}.")
        for name, size in parts.items()
        if name in _RARER_REMEDIES and size >= sum(parts.values()) / 10
    ]
    lines += ["What would help, largest part first:", *(f"  {text}" for _, text in sorted(remedies)[::-1])]
    return "\n".join(lines)
