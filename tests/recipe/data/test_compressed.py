"""Files that zstd compressed."""

import gzip
import json

import pyarrow
import pytest

from tests.recipe.support import data

ROWS = [{"prompt": f"é{n}:", "response": f" {n * n}"} for n in range(40)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()
CSV = "prompt,response\r\n" + "".join(f'{row["prompt"]},"{row["response"]}"\r\n' for row in ROWS)


def zst(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


SAVED = {
    "rows.jsonl.zst": zst(JSONL),
    "frames.JSONL.ZSTD": zst(JSONL[:3]) + zst(JSONL[3:]),
    "list.json.zst": zst(json.dumps(ROWS).encode()),
    "utf16.csv.zst": zst(CSV.encode("utf-16")),
}


@pytest.mark.parametrize("name", SAVED)
def test_it_reads_as_the_plain_file(work, name):
    plain = work.examples(data(work.write("plain.jsonl", JSONL)))
    assert len(plain) == 40 and work.examples(data(work.write(name, SAVED[name]))) == plain


@pytest.mark.parametrize("content", [zst(JSONL)[:-5], zst(JSONL) + zst(JSONL)[:30], JSONL])
def test_a_damaged_file_is_refused(work, content):
    assert "rows.jsonl.zst: cannot be read" in work.refusal(data(work.write("rows.jsonl.zst", content)))


def test_what_cannot_be_read_as_it_is_says_to_decompress_it(work):
    # This frame has a window of 2 GiB, as `zstd --long=31` writes it, and one empty block.
    long_window = work.write("long.jsonl.zst", bytes.fromhex("28b52ffd 00a8 010000"))
    assert "zstd -d --long=31" in work.refusal(data(long_window))
    assert "Decompress it first" in work.refusal(data(work.write("rows.parquet.zst", zst(b"PAR1"))))


@pytest.mark.parametrize("name", ["set", "set/*"])
def test_a_copy_beside_its_original_is_not_read_twice(work, name):
    work.write("set/a.jsonl", JSONL)
    work.write("set/a.jsonl.zst", zst(JSONL))
    work.write("set/b.jsonl.zst", zst(JSONL.partition(b"\n")[0]))
    work.write("set/b.jsonl.gz", gzip.compress(JSONL.partition(b"\n")[0]))
    assert len(work.examples(data(name))) == 41
