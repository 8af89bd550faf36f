"""Reads and writes sharded checkpoints of format 2, which are torch.distributed.checkpoint folders."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from ..._compat.checkpoints import METADATA_GLOBALS
from ..errors import RecipeError, first_line
from ..ranks import Ranks
from . import torch_files
from .pieces import LazyTensor, Piece, whole

FORMAT_VERSION = 2


def write(folder: Path, pieces: dict[str, Piece], ranks: Ranks) -> None:
    """Writes every rank's pieces. What several ranks hold is written once."""
    try:
        dcp.save({}, storage_writer=_PatientWriter(folder, ranks), planner=_PiecePlanner(pieces))
    except dcp.CheckpointException as error:
        raise OSError(str(next(iter(error.failures.values()))[0])) from None


def read(folder: Path, trained: list[str]) -> dict[str, Any]:
    """Returns the weights, and the optimizer's state by each weight's place in `trained`."""
    reader, numbers = _Reader(folder), {name: number for number, name in enumerate(trained)}
    state: dict[str, Any] = {"weights": {}, "optimizer": {}}
    for key, described in reader.metadata.state_dict_metadata.items():
        kind, _, name = key.partition(".")
        value = _DcpTensor(reader, key, described.size)
        if kind == "weights":
            state[kind][name] = value
        else:
            name, _, moment = name.rpartition(".")
            state[kind].setdefault(numbers[name], {})[moment] = value if value.shape else whole(value)
    return state


class _PatientWriter(dcp.FileSystemWriter):
    """Has the ranks wait for the slowest disk here, and not in the collective that follows."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        super().__init__(folder)
        self._ranks = ranks

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future:
        with self._ranks.long_work():
            try:
                return super().write_data(plan, planner)
            except Exception as error:  # It waits until all have met. torch then tells every rank of it.
                failure = error
        raise failure


class _PiecePlanner(dcp.DefaultSavePlanner):
    """Gives each tensor its true shape, whichever version of FSDP has cut it."""

    def __init__(self, pieces: dict[str, Piece]) -> None:
        super().__init__()
        self._shapes = {key: piece.shape for key, piece in pieces.items()}
        self._boxes = {(key, corner): box for key, piece in pieces.items() for corner, box in piece.boxes()}

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for (key, corner), box in self._boxes.items():
            chunk = dcp.ChunkStorageMetadata(corner, box.shape)
            described = TensorWriteData(chunk, TensorProperties(box.dtype), self._shapes[key])
            items.append(
                dcp.WriteItem(MetadataIndex(key, corner), WriteItemType.SHARD, tensor_data=described)
            )
        self.plan = dcp.SavePlan(items, planner_data={key: (key,) for key in self._shapes})
        return self.plan

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        # A copy, since torch would store all of the storage that a view is part of.
        assert write_item.index.offset is not None
        return self._boxes[write_item.index.fqn, write_item.index.offset].to("cpu", copy=True)


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or name in METADATA_GLOBALS.get(module, ())):
            raise pickle.UnpicklingError(f"its .metadata names {module}.{name}, which might run code")
        return super().find_class(module, name)


class _Reader:
    """Reads a folder's chunks. PyTorch's own reader would run what `.metadata` names, and `torch.load`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with (folder / ".metadata").open("rb") as file:
            self.metadata = _MetadataUnpickler(file).load()

    def chunk(self, index: MetadataIndex) -> Tensor:
        place = self.metadata.storage_data[index]
        try:
            with (self._folder / Path(place.relative_path).name).open("rb") as file:
                file.seek(place.offset)
                chunk = torch_files.load_bytes(file.read(place.length))
            if not isinstance(chunk, Tensor):
                raise ValueError(f"{index.fqn} is no tensor")
        except (OSError, ValueError, pickle.UnpicklingError) as error:
            raise RecipeError(f"{self._folder} cannot be read ({first_line(error)}). Use another.") from None
        return chunk


@dataclass
class _DcpTensor(LazyTensor):
    reader: _Reader
    key: str
    shape: torch.Size

    def rows(self, first: int, count: int) -> Tensor:
        described, rank = self.reader.metadata.state_dict_metadata[self.key], len(self.shape)
        box = torch.zeros([count, *self.shape[1:]][:rank], dtype=described.properties.dtype, device="cpu")
        wanted = dcp.ChunkStorageMetadata(torch.Size([first, *[0] * rank][:rank]), box.shape)
        for item in create_read_items_for_chunk_list(self.key, described, [wanted]):
            part = _block(self.reader.chunk(item.storage_index), item.storage_offsets, item.lengths)
            _block(box, item.dest_offsets, item.lengths).copy_(part)
        return box


def _block(tensor: Tensor, corner: torch.Size, sizes: torch.Size) -> Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(corner, sizes, strict=True))]
