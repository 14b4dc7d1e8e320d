"""One image under Pillow: whether it is whole, and whether engines would all see it as it looks.

llama.cpp reads no WebP and Ollama no GIF. Most engines ignore a photo's orientation, and show the
colours that hide under transparent pixels, which turns black writing into a black square.
"""

import struct
import zlib
from base64 import b64decode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import PIL.Image
from PIL.GifImagePlugin import GifImageFile
from PIL.Image import Transpose
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from gateway.core.checkpoint import checkpoint
from gateway.core.errors import invalid
from gateway.core.messages import Image
from gateway.media.containers import Bare, bare_jpeg, bare_png, check_png_rows, orientation
from gateway.media.reading import from_bytes

# Named one by one, since `PIL.Image.open` would try every format, and some run other programs.
_FORMATS: dict[str, tuple[Callable[[bytes], Bare], type[ImageFile]]] = {
    "image/png": (bare_png, PngImageFile),
    "image/jpeg": (bare_jpeg, JpegImageFile),
    "image/gif": (Bare, GifImageFile),
    "image/webp": (Bare, WebPImageFile),
}
# What reading a damaged file raises.
_DAMAGE = (
    *(OSError, SyntaxError, ValueError, EOFError, LookupError, TypeError, ArithmeticError),
    *(struct.error, zlib.error, PIL.Image.DecompressionBombError),
)
_PLAIN_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
_TO_UPRIGHT = {  # by Exif's orientation
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_MOST_READS = 4096  # ordinary files take a few hundred at most


class _PacedFile(BytesIO):
    """Pillow reads and writes in pieces, which lets its work be paced, abandoned and bounded."""

    _reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        checkpoint()
        self._reads += 1
        if self._reads > _MOST_READS:
            raise ValueError("it has too many parts")
        return super().read(size)

    def write(self, data: Any, /) -> int:
        checkpoint()
        return super().write(data)


def size_of(image: Image) -> tuple[int, int]:
    """Decodes no pixel."""
    with _opened(image) as (_, picture):
        return picture.size


def plain(image: Image) -> Image:
    """The image itself if it can be, and else a copy that is upright and opaque."""
    written = _PacedFile()
    with _opened(image) as (bare, picture):
        if picture.format == "PNG":
            check_png_rows(bare.data)
        picture.load()
        turn = _TO_UPRIGHT.get(orientation(bare.exif or picture.info.get("exif", b"")))
        is_usual = bare.is_common and picture.mode in _PLAIN_MODES and turn is None
        if is_usual and not _has_holes(picture):
            return image
        copy = _opaque(picture)
        picture.close()  # which frees its pixels before another copy is made
        copy = copy if turn is None else copy.transpose(turn)
        if image.media_type in ("image/jpeg", "image/webp"):  # a photo as PNG is ten times as large
            copy.save(written, "JPEG", quality=95, subsampling=0)
        else:
            copy.save(written, "PNG", compress_level=1)
    return from_bytes(written.getvalue(), image.param)


@contextmanager
def _opened(image: Image) -> Iterator[tuple[Bare, ImageFile]]:
    strip, reader = _FORMATS[image.media_type]
    try:
        bare = strip(b64decode(image.base64))
        with reader(_PacedFile(bare.data)) as picture:
            yield bare, picture
    except _DAMAGE as error:
        reason = ascii(str(error)[:100])[1:-1]
        message = f"{image.param}: the image is broken or cut short ({reason}). Send it again."
        raise invalid(image.param, message) from None


def _has_holes(picture: PIL.Image.Image) -> bool:
    if not picture.has_transparency_data:
        return False
    with_alpha = picture if picture.mode in ("LA", "RGBA") else picture.convert("RGBA")
    return with_alpha.getchannel("A").getextrema()[0] == 0


def _opaque(picture: PIL.Image.Image) -> PIL.Image.Image:
    """A copy, on white."""
    if picture.mode == "I;16":  # `convert` would clip it, and not scale it
        picture = picture.point(lambda level: level / 256).convert("L")
    if picture.has_transparency_data and picture.mode != "RGBA":
        picture = picture.convert("RGBA")
    copy = PIL.Image.new("RGB", picture.size, "white")
    copy.paste(picture, mask=picture if picture.mode == "RGBA" else None)
    return copy
