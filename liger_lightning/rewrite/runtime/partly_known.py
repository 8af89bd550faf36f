"""Where pad positions cannot be computed, a script may still read the real tokens, and nothing else.

A `PartlyKnown` tensor has a flag for each value that rests on a pad position. Operators pass flags on,
and masking or selecting clears them. A result with no flag left is a plain tensor.
"""

from itertools import count
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._compat import tensors as private
from ..._compat.operators import OpOverload
from .flag_rules import Flagged, flags_of, flags_of_results


class PartlyKnown(Flagged):
    """`message` is the error for whatever would read a flagged value."""

    message: str
    __torch_function__ = private.NO_TORCH_FUNCTION

    @classmethod
    def of(cls, values: Tensor, unknown: Tensor, message: str) -> Tensor:
        if not (values.numel() and unknown.any()):
            return values
        if not values.ndim:
            raise RuntimeError(message)
        x = private.wrapper_tensor(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=values.device,
        )
        x.contents, x.unknown, x.message = values, unknown.to(values.device).expand(values.shape), message
        return x

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(self.message)

    tolist = numpy = data_ptr = untyped_storage = _refuse
    __array__ = __dlpack__ = __reduce_ex__ = __deepcopy__ = _refuse

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"tensor(size={tuple(self.shape)}, with pad positions that were not computed)"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if (
            torch.is_inference_mode_enabled()
            and (parts := func.decompose(*args, **kwargs)) is not NotImplemented
        ):
            return parts
        flagged = [x for x in private.tree_leaves((args, kwargs)) if isinstance(x, PartlyKnown)]
        plain = private.tree_map_only(PartlyKnown, lambda x: x.contents, (args, kwargs))
        # A gradient that reaches a pad position is refused where the padding was skipped.
        reads_no_value = name.endswith("_like") or name.startswith("new_")
        if private.is_in_backward() or reads_no_value or not any(x.unknown.any() for x in flagged):
            return func(*plain[0], **plain[1])
        flags, message = flags_of_results(func, args, kwargs), flagged[0].message
        if flags is None:
            raise RuntimeError(message)
        if name.endswith("_"):
            changed, unknown = args[0], flags(0, args[0])
            if (unknown & ~flags_of(changed)).any():  # Views of the tensor would miss a new flag.
                raise RuntimeError(message)
            func(*plain[0], **plain[1])
            if isinstance(changed, PartlyKnown):
                changed.unknown = unknown.expand(changed.shape)
            return changed
        results, numbers = func(*plain[0], **plain[1]), count()
        # A view shares its base's version counter, so it is an inference tensor only if its base is.
        is_inference = args[0].is_inference() if func.is_view else torch.is_inference_mode_enabled()
        with torch.inference_mode(is_inference):
            return private.tree_map_only(
                Tensor, lambda y: cls.of(y, flags(next(numbers), y), message), results
            )
