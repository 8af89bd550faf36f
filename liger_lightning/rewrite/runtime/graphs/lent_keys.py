"""During a capture, this module carries shared keys and values from one group of layers to later ones."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass
class _Loan:
    made: Tensor  # It is part of the lender's autograd graph.
    leaf: Tensor  # Later groups get this, on the same memory.
    grad: Tensor | None = None


class LentKeys:
    """It holds the mapping that the captured layers share.

    Each group has a backward graph of its own, so what it lends is cut off as a leaf. The borrowers' graphs
    sum that leaf's gradients in the pool, and the lender's graph starts from the sum.
    """

    def __init__(self) -> None:
        self.mapping: dict[Hashable, tuple[Tensor, ...]] = {}
        self._groups: list[list[_Loan]] = []

    def end_group(self) -> None:
        known, loans = {id(leaf) for leaf in self.leaves()}, list[_Loan]()

        def cut_off(x: Tensor) -> Tensor:
            if id(x) in known or not x.requires_grad:
                return x
            loans.append(_Loan(x, x.detach().requires_grad_()))
            return loans[-1].leaf

        self.mapping.update({key: tuple(map(cut_off, entry)) for key, entry in self.mapping.items()})
        self._groups.append(loans)

    def take_last_group(self) -> tuple[list[Tensor], list[Tensor]]:
        """Returns what the last group that is left has lent to later ones, and its summed gradients."""
        used = [(loan.made, loan.grad) for loan in self._groups.pop() if loan.grad is not None]
        return [made for made, _ in used], [grad for _, grad in used]

    def leaves(self) -> list[Tensor]:
        """Returns what the groups that are left have lent."""
        return [loan.leaf for loans in self._groups for loan in loans]

    def add_gradients(self, grads: Sequence[Tensor | None]) -> None:
        """Adds one group's gradients of `leaves`."""
        for loan, grad in zip((loan for loans in self._groups for loan in loans), grads, strict=True):
            if grad is not None:
                loan.grad = grad if loan.grad is None else loan.grad + grad
