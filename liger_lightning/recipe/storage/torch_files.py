"""Reads what `torch.save` wrote, as data.

`torch.load(weights_only=True)` lets a crafted file corrupt memory before torch 2.10, since its pickle can
act on live tensors and misstate their sizes. Here a pickle reaches neither torch nor numpy: it gets plain
containers and inert records, and each tensor's bounds are checked before it is made.
"""

import io
import pickle
import struct
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

import torch
from torch import Tensor

from ..._compat.checkpoints import (
    PARAMETER_BUILDERS,
    STORAGE_DTYPES,
    SUBCLASS_BUILDER,
    TENSOR_BUILDERS,
    UNUSED_GLOBALS,
)

_ZIP_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and the extra field.


class HoldsCode(pickle.UnpicklingError):
    """The pickle names a class or function, which only a full unpickler could run."""


def load_file(path: Path) -> object:
    """Returns the file's content. Its tensors are mapped, so they are read only where they are used."""
    with path.open("rb") as file:
        mapped = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)
        return _load(file, mapped.untyped_storage())


def load_bytes(content: bytes) -> object:
    """Returns the content of a file that is already in memory."""
    memory = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    return _load(io.BytesIO(content), memory.untyped_storage())


class _Storage(NamedTuple):
    """This is the place of a storage's bytes in the file."""

    start: int
    length: int
    dtype: torch.dtype


class _View(NamedTuple):
    """This is what the pickle says of a tensor. None of it has been checked."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def _load(file: IO[bytes], memory: torch.UntypedStorage) -> object:
    try:
        with zipfile.ZipFile(file) as archive:
            return _with_tensors(_Unpickler(archive, file).load(), memory, {})
    except HoldsCode:
        raise
    except Exception as error:  # A malformed pickle can raise nearly anything.
        raise pickle.UnpicklingError(str(error) or type(error).__name__) from error


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, file: IO[bytes]) -> None:
        self._archive, self._file = archive, file
        self._folder = archive.namelist()[0].partition("/")[0]
        order = f"{self._folder}/byteorder"
        if order in archive.namelist() and archive.read(self._record("byteorder")) != sys.byteorder.encode():
            raise ValueError("it was written with another byte order")
        super().__init__(io.BytesIO(archive.read(self._record("data.pkl"))))
        self._globals = _stand_ins()

    def _record(self, name: str) -> zipfile.ZipInfo:
        record = self._archive.getinfo(f"{self._folder}/{name}")
        if record.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{name} is compressed, which torch.save never does")
        return record

    def find_class(self, module: str, name: str) -> object:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        path = f"{module.replace('__builtin__', 'builtins')}.{name}"
        if path not in self._globals:
            raise HoldsCode(path)
        return self._globals[path]

    def persistent_load(self, described: tuple[str, torch.dtype, str, str, int]) -> _Storage:
        _, dtype, key, _, count = described
        record = self._record(f"data/{key}")
        if record.file_size != count * dtype.itemsize:
            raise ValueError(f"the storage {key} is not of the size that it claims")
        self._file.seek(record.header_offset)
        header = _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(self._file.read(_ZIP_HEADER.size)))
        return _Storage(record.header_offset + header, record.file_size, dtype)


def _stand_ins() -> dict[str, object]:
    """Returns what each allowed name stands for. They are made anew, as a pickle can set attributes."""

    class Unused:
        """Stands for a value that trainers store and that nothing here reads, such as a random state."""

        def __init__(self, *_: object) -> None: ...

        def __setstate__(self, _: object) -> None: ...

    def view(storage: _Storage, offset: int, shape: tuple, strides: tuple, *rest: object) -> _View:
        if any(isinstance(flags, dict) and any(flags.values()) for flags in rest):
            raise ValueError("a tensor has hooks, or is a lazy negation or conjugate")
        dtype = next((x for x in rest if isinstance(x, torch.dtype)), storage.dtype)
        return _View(storage, offset, shape, strides, dtype)

    def with_attributes(build: Callable[..., _View], _: object, arguments: tuple, __: object) -> _View:
        return build(*arguments)

    return {
        **STORAGE_DTYPES,
        **dict.fromkeys(UNUSED_GLOBALS, Unused),
        **dict.fromkeys(TENSOR_BUILDERS, view),
        **dict.fromkeys(PARAMETER_BUILDERS, lambda tensor, *_: tensor),
        SUBCLASS_BUILDER: with_attributes,
        "collections.OrderedDict": OrderedDict,
        "collections.Counter": dict,
        "builtins.set": set,
        "builtins.complex": complex,
        "torch.Size": tuple,
        "_codecs.encode": lambda text, _: text.encode("latin1"),  # This is how bytes are pickled.
    }


def _with_tensors(value: object, memory: torch.UntypedStorage, done: dict[int, object]) -> object:
    """Returns a copy with a tensor for each view. `done` keeps shared parts from being copied twice."""
    if id(value) not in done:
        if isinstance(value, _View):
            done[id(value)] = _tensor(value, memory)
        elif isinstance(value, dict):
            done[id(value)] = {key: _with_tensors(x, memory, done) for key, x in dict.items(value)}
        elif isinstance(value, list | tuple):
            items = [_with_tensors(x, memory, done) for x in value]
            done[id(value)] = items if isinstance(value, list) else tuple(items)
    return done.get(id(value), value)


def _tensor(view: _View, memory: torch.UntypedStorage) -> Tensor:
    storage, offset, shape, strides, dtype = view
    numbers = (offset, *shape, *strides)
    if type(storage) is not _Storage or not all(type(x) is int and 0 <= x < 2**63 for x in numbers):
        raise ValueError("a tensor's description is malformed")
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    end = storage.start + storage.length
    if (last + 1) * dtype.itemsize > storage.length or end > memory.nbytes():
        raise ValueError("a tensor reaches past the end of its storage")
    if str(dtype).startswith(("torch.qint", "torch.quint")):
        raise ValueError("it holds a tensor of torch's quantised types")
    own = memory[storage.start : end]
    return torch.empty(0, dtype=dtype, device="cpu").set_(own, offset, shape, strides)
