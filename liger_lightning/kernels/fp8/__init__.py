"""These kernels cast to FP8, alone or along with the op that makes their input.

`ops/_fp8.py` has the definitions.
"""

from .activation import activate, activate_backward, by_row, empty_rows
from .balance import balance
from .checksum import checksum
from .norm import norm, transpose_normed
from .tiles import transpose

__all__ = [
    "activate",
    "activate_backward",
    "balance",
    "by_row",
    "checksum",
    "empty_rows",
    "norm",
    "transpose",
    "transpose_normed",
]
