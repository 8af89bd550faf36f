"""Finds a row's images, in its columns and in its turns' parts, and gives each a place in the turns' text."""

import base64
import io
import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import PIL.Image

from ...errors import RecipeError, first_line
from ..cells import is_blank, parsed
from ..columns import IMAGE_COLUMNS, Row, take
from ..notes import RowNotes

# It stands for an image in a turn's text, and is the key of a turn's images until they are placed.
# Unicode keeps it for a program's own use.
IMAGE = "\ufdd2"
PART_TYPES = ("image", "image_url", "input_image")
_PART_KEYS = ("image", "image_url", "url", "path", "base64", "bytes")
_WRITTEN_MARK = "<image>"  # LLaVA's data and LLaMA-Factory's say in this way where an image goes.
# numpy prints no comma between an array's items, and Python would read them as one text.
_NUMPY_GAP = re.compile(r"(?<=[^[,\s]['\"])\s+(?=['\"])")
_ADDRESS = re.compile(r"\w[\w+.-]*://")
# A data URL's header, or else how JPEG, PNG, GIF and WebP files start in base64.
_BASE64 = re.compile(r"data:[^,]*;base64,|(?=(/9j/|iVBORw0K|R0lGOD|UklGR)[\w+/=\s]{32,}\Z)")


class Address(NamedTuple):
    url: str


class FromColumn(NamedTuple):
    """This is a part that stands for an image of the row's column: the one at `number`, or else the next."""

    number: int | None


ImageSource = Path | bytes | Address


def take_part_image(part: Row) -> object:
    """Removes from a content part the keys that say which image it is, and returns that image."""
    given = [value for key in _PART_KEYS if (value := take(part, key)) is not None]
    if not is_blank(text := part.pop("text", None)):
        part["caption"] = text  # It is named as a field that is not used.
    index = part.pop("index") if not given and type(part.get("index")) is int else None
    return given[0] if given else FromColumn(index)


def has_images(row: Row) -> bool:
    return any(_listed(row[name]) for name in IMAGE_COLUMNS if name in row)


def place_images(messages: list[dict[str, Any]], row: Row, notes: RowNotes) -> list[ImageSource]:
    """Returns the images in the order of the `IMAGE`s in the turns' text, which it adds for a column's."""
    in_parts = [image for message in messages for image in message.pop(IMAGE, ())]
    single, several = (_listed(row.pop(name, None)) for name in IMAGE_COLUMNS)
    if single and several:
        raise RecipeError("the row has both `image` and `images`. Name one in `columns`, as its `images`.")
    if not ((in_columns := single or several) or in_parts):
        return []
    if not in_parts:
        in_parts = _mark(messages, len(in_columns))
    wanted = [x.number for x in in_parts if isinstance(x, FromColumn)]
    order = [number if index is None else index for number, index in enumerate(wanted)]
    if order and not in_columns:
        raise RecipeError(
            "an image's part names no image, and the row has none in a column. Give the part a `path`, "
            "`url` or `base64`, or the row its `images`."
        )
    if set(order) != set(range(len(in_columns))):
        raise RecipeError(
            f"the turns have places for {len(set(order))} of the column's images, and it has "
            f"{len(in_columns)}. Give each image of `images` one `{_WRITTEN_MARK}` in the text, or one part "
            '{"type": "image"}.'
        )
    if sum(message["content"].count(IMAGE) for message in messages) != len(in_parts):
        raise RecipeError("the text holds U+FDD2, which is no character. Remove it.")
    if any(IMAGE in message["content"] for message in messages if message["role"] == "assistant"):
        raise RecipeError("a reply has an image, and a model writes only text. Move it to a user's turn.")
    chosen = (in_columns[index] for index in order)
    return [_source(next(chosen) if isinstance(x, FromColumn) else x, notes.folder) for x in in_parts]


def refuse_spare_marks(prompts: list[str]) -> None:
    """Refuses marks that no image has taken. To most models they would be ordinary text."""
    if any(_WRITTEN_MARK in prompt for prompt in prompts):
        raise RecipeError(
            f"the text holds `{_WRITTEN_MARK}`, and the row's `images` has none for it. Remove the mark, or "
            "give the row its image."
        )


def _listed(cell: object) -> list[object]:
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with_commas = parsed(_NUMPY_GAP.sub(", ", cell))
        cell = parsed(cell) if isinstance(with_commas, str) else with_commas
        if isinstance(cell, str) and re.search(r"'bytes': b['\"]", cell):
            raise RecipeError(
                "an image's bytes were printed as text. Save the set as Parquet, or give paths."
            )
    return [item for item in (cell if isinstance(cell, list | tuple) else [cell]) if not is_blank(item)]


def _mark(messages: list[dict[str, Any]], count: int) -> list[FromColumn]:
    """Marks where the column's images go: where the text says, or else before the first question."""
    asked = [message for message in messages if message["role"] != "assistant"]
    if written := sum(message["content"].count(_WRITTEN_MARK) for message in asked):
        for message in asked:
            message["content"] = message["content"].replace(_WRITTEN_MARK, IMAGE)
    elif first := next((message for message in asked if message["role"] == "user"), None):
        first["content"], written = IMAGE * count + first["content"], count
    return [FromColumn(None)] * written


def _source(image: object, folder: Path) -> ImageSource:
    if isinstance(image, Mapping):  # It is one of `datasets`' images, or OpenAI's `image_url`.
        image = next(filter(None, map(image.get, ("bytes", "path", "url"))), None)
    if isinstance(image, bytes | bytearray):
        return bytes(image)
    if isinstance(image, PIL.Image.Image):
        return _as_png(image)
    if not isinstance(image, str | os.PathLike):
        found = "an object with no `bytes`, `path` or `url`" if image is None else f"a {type(image).__name__}"
        raise RecipeError(f"an image is {found}. Give the path of its file, or the file's bytes.")
    name = os.fspath(image).strip()
    if header := _BASE64.match(name):
        try:
            return base64.b64decode(name[header.end() :])
        except ValueError:
            raise RecipeError("an image is not valid base64. Mend or remove the row.") from None
    return Address(name) if _ADDRESS.match(name.removeprefix("file://")) else _path(name, folder)


def _path(name: str, folder: Path) -> Path:
    """Returns the file of that name, or else the one that Windows, a browser or macOS would spell so."""
    exact = name.removeprefix("file://")
    if os.path.lexists(path := folder / os.path.expanduser(exact)):
        return path
    plain = (exact if exact == name else unquote(exact)).strip('"').replace("\\", "/")
    spellings = (plain, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain))
    return next(filter(os.path.lexists, (folder / os.path.expanduser(x) for x in spellings)), path)


def _as_png(image: PIL.Image.Image) -> bytes:
    """Returns a file that holds exactly what transformers' loader makes of the image."""
    from transformers.image_utils import load_image

    file = io.BytesIO()
    try:
        load_image(image).save(file, "PNG", compress_level=1, icc_profile=None)
    except (OSError, ValueError, SyntaxError) as error:
        raise RecipeError(
            f"an image is damaged ({first_line(error)}). Replace it, or remove the row."
        ) from None
    return file.getvalue()
