"""Reads images from paths, bytes and addresses, and knows each by its content."""

import hashlib
import http.client
import io
import os
import stat
import tempfile
import urllib.request
from pathlib import Path
from typing import NamedTuple

import PIL.Image

from ...config.images import Images
from ...errors import RecipeError, first_line
from ..chat.image_parts import Address, ImageSource

_MAX_BYTES = 256 << 20
_TIMEOUT_SECONDS = 30
# Pillow knows more, and for one of them it would start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_MEND = "Replace it, or remove the row."


class ImageFile(NamedTuple):
    """This is a file as it was when its row was tokenised. `name` is what messages call it."""

    path: str
    name: str
    digest: str
    stamp: str

    @property
    def is_unchanged(self) -> bool:
        """Returns whether it has the same content. That is read only if the file has been touched."""
        try:
            return _stamp(self.path) == self.stamp or _digest(_read(self.path)) == self.digest
        except (OSError, RecipeError):
            return False


def image_file(source: ImageSource, settings: Images, store: Path) -> ImageFile:
    """Returns the image's own file, or else a copy in the folder `store`."""
    if isinstance(source, Path):
        try:
            stamp = _stamp(source)  # Before the content, so that a change in between shows later.
            return ImageFile(str(source), f"the image {source}", _digest(_read(source)), stamp)
        except (OSError, ValueError) as error:
            problem = error.strerror if isinstance(error, OSError) else first_line(error)
            raise RecipeError(
                f"the image {str(source)[:300]} cannot be read ({problem}). Give its path from the data "
                "file's folder, or an absolute one."
            ) from None
    name, content = "an image", source
    if isinstance(content, Address):
        name, content = f"the image {shown_address(content.url)}", _fetch(content.url, settings)
    path = store / (digest := _digest(content))
    if not ImageFile(str(path), name, digest, "").is_unchanged:
        store.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", dir=store) as folder:
            (draft := Path(folder, digest)).write_bytes(content)
            draft.replace(path)
    return ImageFile(str(path), name, digest, _stamp(path))


def decode(file: ImageFile, pixel_limit: int) -> PIL.Image.Image:
    """Returns the image as transformers' loader does: upright, and in RGB."""
    from transformers.image_utils import load_image

    try:
        content = _read(file.path)
    except OSError:
        content = None
    if content is None or _digest(content) != file.digest:
        raise RecipeError(f"{file.name} has changed since the run started. Put it back, and resume the run.")
    PIL.Image.init()
    try:
        image = PIL.Image.open(io.BytesIO(content), formats=[x for x in _FORMATS if x in PIL.Image.OPEN])
        if image.width * image.height <= pixel_limit:
            return load_image(image)
        size = f"{image.width:,} x {image.height:,} pixels"
    except PIL.Image.DecompressionBombError:
        size = "far too many pixels"
    except PIL.UnidentifiedImageError:
        raise RecipeError(f"{file.name} is none of {', '.join(_FORMATS)}. {_MEND}") from None
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise RecipeError(f"{file.name} is damaged ({first_line(error)}). {_MEND}") from None
    raise RecipeError(
        f"{file.name} has {size}, and `images.pixel_limit` is {pixel_limit:,}. Shrink it, or raise the limit."
    )


def shown_address(url: str) -> str:
    """Returns an address without its login and its query, which may be secret."""
    scheme, _, rest = url.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"[:200]


def not_fetched(url: str) -> RecipeError:
    return RecipeError(
        f"the image {shown_address(url)} is an address, and those are fetched only if the recipe asks. "
        "Download it, or set `images.fetch_urls: true`."
    )


def _fetch(url: str, settings: Images) -> bytes:
    name = f"the image {shown_address(url)}"
    if not url.lower().startswith(("http://", "https://")):
        raise RecipeError(f"{name} is neither a path nor an http or https address. Download it.")
    if not settings.fetch_urls:
        raise not_fetched(url)
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            content = response.read(_MAX_BYTES + 1)
    except (OSError, ValueError, http.client.HTTPException) as error:
        problem = first_line(error) if isinstance(error, OSError) else type(error).__name__
        raise RecipeError(f"{name} could not be fetched ({problem}). {_MEND}") from None
    if len(content) > _MAX_BYTES:
        raise _too_large(name)
    return content


def _read(path: str | Path) -> bytes:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise RecipeError(f"the image {path} is not a file. {_MEND}")
    if status.st_size > _MAX_BYTES:
        raise _too_large(f"the image {path}")
    return Path(path).read_bytes()


def _too_large(name: str) -> RecipeError:
    return RecipeError(f"{name} is over {_MAX_BYTES >> 20} MiB, the limit. Shrink it.")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _stamp(path: str | Path) -> str:
    """Returns what any write changes. A program can set a file's mtime back, but not its ctime."""
    status = os.stat(path)
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
