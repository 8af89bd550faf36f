"""Checkpoints are read as data: sound ones as torch reads them, and crafted ones not at all."""

import datetime
import io
import pickle
import random
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch

from liger_lightning.recipe.errors import RecipeError
from liger_lightning.recipe.storage import torch_files
from liger_lightning.recipe.storage.pieces import whole
from liger_lightning.recipe.storage.reading import read_checkpoint

STORED = Path(__file__).parents[2] / "stored"


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def with_pickle(content, change):
    """The same archive, with its pickle changed and its checksums right."""
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith("data.pkl") else old.read(name))
    return buffer.getvalue()


def test_tensors_of_every_kind_are_those_that_were_saved(tmp_path):
    grid, marked = torch.randn(4, 6), torch.ones(2)
    marked.note = "an attribute"
    dtypes = [torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool]
    tensors = OrderedDict({str(dtype): grid.to(dtype) for dtype in dtypes})
    tensors |= {"view": grid.T[1:, ::2], "expanded": grid[0].expand(3, 6), "empty": grid[:0]}
    tensors |= {"scalar": grid[1, 1], "parameter": torch.nn.Parameter(grid), "marked": marked}
    plain = {"numbers": [1, 2.5, None, (True, "x")], "bytes": b"\xff\0", "set": {1}}
    unused = [datetime.datetime.now(), np.random.get_state(), torch.__version__, torch.device("cpu")]
    torch.save({"tensors": tensors, "plain": plain, "unused": unused}, tmp_path / "x.pt")
    for found in (torch_files.load_file(tmp_path / "x.pt"), torch_files.load_bytes(saved(tensors))):
        assert found.pop("plain", plain) == plain
        torch.testing.assert_close(found.get("tensors", found), dict(tensors), rtol=0, atol=0)


def test_a_tensor_holds_its_own_bytes_and_changing_it_leaves_the_file(tmp_path):
    torch.save([torch.zeros(3), torch.zeros(1000)], path := tmp_path / "x.pt")
    small = torch_files.load_file(path)[0].add_(1)
    assert small.untyped_storage().nbytes() == 12 and not torch.load(path)[0].any()


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (b"K\x07t", b"K\x70t", "not of the size"),  # The storage's length.
        (b"K\x07\x85", b"K\x70\x85", "past the end"),  # The tensor's shape.
        (b"K\x01\x85", b"K\x02\x85", "past the end"),  # Its stride.
        (b"QK\x00", b"QJ\xff\xff\xff\xff", "malformed"),  # Its offset.
    ],
)
def test_a_tensor_that_misstates_its_size_is_refused(old, new, said):
    content = with_pickle(saved(torch.zeros(7)), lambda code: code.replace(old, new))
    with pytest.raises(pickle.UnpicklingError, match=said):
        torch_files.load_bytes(content)


def test_a_pickle_cannot_write_into_a_tensor():
    assigns = b"K\x00K\x05s."  # tensor[0] = 5
    with pytest.raises(pickle.UnpicklingError, match="item assignment"):
        torch_files.load_bytes(with_pickle(saved(torch.zeros(7)), lambda code: code[:-1] + assigns))


def test_a_pickle_with_changed_bytes_is_read_or_refused():
    content, chance, refused = saved({"a": torch.ones(3, 2), "b": [torch.arange(4)]}), random.Random(0), 0

    def change(code):
        code = bytearray(code)
        code[chance.randrange(len(code))] = chance.choice(b"\0\x01\x05\x7f(KRQbst}\x85")
        return bytes(code)

    for _ in range(300):
        try:
            torch_files.load_bytes(with_pickle(content, change))
        except pickle.UnpicklingError:
            refused += 1
    assert 100 < refused < 300


def test_neither_kind_of_checkpoint_goes_through_torch_load(tmp_path, monkeypatch):
    monkeypatch.delattr(torch, "load")
    paths = [*STORED.glob("*/*/checkpoints/ba*")]
    assert {path.suffix for path in paths} == {".pt", ".shards"}
    for path in paths:
        weight = next(iter(read_checkpoint(path, trusted=False)["weights"].values()))
        assert whole(weight).isfinite().all()
    (tmp_path / "x.pt").write_bytes(with_pickle(saved({}), lambda _: b"cos\ngetcwd\n)R."))
    with pytest.raises(RecipeError, match="would run code"):
        read_checkpoint(tmp_path / "x.pt", trusted=False)
