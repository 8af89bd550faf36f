"""These are the ops as modules, for models of your own.

Parameters have the names that PyTorch's modules give them.
"""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from . import ops
from .ops._backend import Backend
from .ops._criterion import Criterion
from .ops._norm import RmsForm

__all__ = [
    "GELU",
    "CrossEntropyLoss",
    "GeGLU",
    "LayerNorm",
    "LinearCrossEntropy",
    "RMSNorm",
    "RoPE",
    "SwiGLU",
]


class _Op(nn.Module):
    def __init__(self, **keywords: Any) -> None:
        super().__init__()
        self._keywords = keywords

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._keywords.items())


class RMSNorm(_Op):
    def __init__(
        self, width: int, eps: float = 1e-6, *, form: RmsForm = "llama", backend: Backend = "auto"
    ) -> None:
        super().__init__(eps=eps, form=form, backend=backend)
        self.weight = nn.Parameter(torch.empty(width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0.0 if self._keywords["form"] == "gemma" else 1.0)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        return ops.rms_norm(x, self.weight, residual=residual, **self._keywords)


class LayerNorm(nn.LayerNorm):
    def __init__(
        self, width: int, eps: float = 1e-5, *, bias: bool = True, backend: Backend = "auto"
    ) -> None:
        super().__init__(width, eps, bias=bias)
        self._backend = backend

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps, backend=self._backend)


class RoPE(_Op):
    def __init__(self, *, backend: Backend = "auto") -> None:
        super().__init__(backend=backend)

    def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return ops.rope(q, k, cos, sin, **self._keywords)


class SwiGLU(_Op):
    def __init__(self, *, backend: Backend = "auto") -> None:
        super().__init__(backend=backend)

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return ops.swiglu(gate, up, **self._keywords)


class GeGLU(_Op):
    def __init__(self, approximate: Literal["none", "tanh"] = "none", *, backend: Backend = "auto") -> None:
        super().__init__(approximate=approximate, backend=backend)

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return ops.geglu(gate, up, **self._keywords)


class GELU(_Op):
    def __init__(self, approximate: Literal["none", "tanh"] = "none", *, backend: Backend = "auto") -> None:
        super().__init__(approximate=approximate, backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        return ops.gelu(x, **self._keywords)


def _checked(keywords: dict[str, Any]) -> dict[str, Any]:
    Criterion(**{name: x for name, x in keywords.items() if name not in ("return_accuracy", "backend")})
    return keywords


class CrossEntropyLoss(_Op):
    """Takes the keywords of `ops.cross_entropy`. Classes are the last dimension."""

    weight: Tensor | None

    def __init__(self, weight: Tensor | None = None, **keywords: Any) -> None:
        super().__init__(**_checked(keywords))
        self.register_buffer("weight", weight)

    def forward(self, logits: Tensor, target: Tensor) -> Any:
        return ops.cross_entropy(logits, target, weight=self.weight, **self._keywords)


class LinearCrossEntropy(nn.Linear):
    """This head returns its loss when it is given a target, and otherwise `nn.Linear`'s output.

    Takes the keywords of `ops.linear_cross_entropy`. The loss is inside its call, so it may be an FSDP unit.
    """

    class_weight: Tensor | None

    def __init__(
        self,
        width: int,
        classes: int,
        bias: bool = False,
        *,
        class_weight: Tensor | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(width, classes, bias)
        self._keywords = _checked(keywords)
        self.register_buffer("class_weight", class_weight, persistent=False)

    def forward(self, hidden: Tensor, target: Tensor | None = None) -> Any:
        if target is None:
            return super().forward(hidden)
        return ops.linear_cross_entropy(
            hidden, self.weight, target, self.bias, class_weight=self.class_weight, **self._keywords
        )
