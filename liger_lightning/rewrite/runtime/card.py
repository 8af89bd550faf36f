"""This module reads how much memory a card has, and how much of it is taken."""

from typing import NamedTuple

import torch


class Card(NamedTuple):
    """It gives a CUDA device's readings, in bytes. None of them waits for the device."""

    device: torch.device

    def allocated(self) -> int:
        """Returns what tensors hold. It reads the allocator's own counter, and does not ask the driver."""
        return int(torch.cuda.memory_stats_as_nested_dict(self.device)["allocated_bytes"]["all"]["current"])

    def limit(self) -> float:
        """Returns the most that this process can hold, beside other processes and under its own cap."""
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(self.device)
        return min(free + torch.cuda.memory_reserved(self.device), allowed)


def card_of(device: torch.device) -> Card | None:
    """Returns None for a device that is not a card, and while the caller is capturing a graph."""
    return Card(device) if device.type == "cuda" and not torch.cuda.is_current_stream_capturing() else None


def room_for_casts(device: torch.device) -> float:
    """Returns half of what is spare, since a later batch may be longer.

    The allocator still holds a step's peak.
    """
    if device.type != "cuda":
        return torch.inf
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device) - torch.cuda.memory_reserved(device)
    return (min(free, allowed) - total / 10) / 2
