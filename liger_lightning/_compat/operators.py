"""This module reads torch's private schemas and tags of an operator that a dispatch mode is given."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload as OpOverload

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def arguments_by_name(
    func: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, Any]:
    """Returns the arguments of a call, with the defaults of those that were left out."""
    parameters = func._schema.arguments
    given = dict(zip((x.name for x in parameters), args, strict=False))
    return {x.name: x.default_value for x in parameters} | given | dict(kwargs)


def reads_values(func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, object]) -> bool:
    """Returns whether the host must learn something of a tensor's values to finish this call."""
    if func.overloadpacket.__name__ in ("index", "index_put", "index_put_"):
        return any(x is not None and x.dtype == torch.bool for x in args[1])  # Its True values are counted.
    return not _READS_VALUES.isdisjoint(func.tags) and "output_size" not in kwargs
