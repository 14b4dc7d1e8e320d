"""One image under Pillow: whether it is whole, and whether engines would all see it as it looks.

llama.cpp reads no WebP and Ollama no GIF. Most engines ignore a photo's orientation, and show the
colours that hide under transparent pixels, which turns black writing into a black square.
"""

import struct
import zlib
from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

import PIL.Image
from PIL import ExifTags, ImageOps
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from gateway.core.checkpoint import checkpoint
from gateway.core.errors import invalid
from gateway.core.messages import Image
from gateway.media.reading import from_bytes

# Named one by one, since `PIL.Image.open` would try every format, and some run other programs.
_READERS: dict[str, type[ImageFile]] = {
    "image/png": PngImageFile,
    "image/jpeg": JpegImageFile,
    "image/gif": GifImageFile,
    "image/webp": WebPImageFile,
}
# What Pillow raises on a damaged file.
_DAMAGE = (
    *(OSError, SyntaxError, ValueError, EOFError, LookupError, TypeError, ArithmeticError),
    *(struct.error, zlib.error, PIL.Image.DecompressionBombError),
)
_PLAIN_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
_PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)  # the only ones that engines' decoders read
_JPEG_SCAN = b"\xff\xda"
_MOST_SCANS = 100  # a progressive JPEG has about ten, and each costs a pass over all its pixels
_BYTES_PER_PIXEL, _WEBP_BYTES_PER_PIXEL = 8, 16  # with a second copy, and with libwebp's own
_PIECE = 2**20


class _Reader(BytesIO):
    """Pillow reads a file in pieces, which lets its work be paced and abandoned."""

    def read(self, size: int | None = -1, /) -> bytes:
        checkpoint()
        return super().read(size)


class Picture:
    def __init__(self, image: Image) -> None:
        """Reads only the header."""
        self._image, self._data = image, b64decode(image.base64)
        with self._damage_refused(), self._open() as opened:
            self.size = opened.size

    @property
    def bytes_needed(self) -> int:
        is_webp = self._image.media_type == "image/webp"
        each = _WEBP_BYTES_PER_PIXEL if is_webp else _BYTES_PER_PIXEL
        return len(self._data) + each * self.size[0] * self.size[1]

    def plain(self) -> Image:
        """The image itself if it can be, and else a copy that is upright and opaque."""
        media_type = self._image.media_type
        with self._damage_refused():
            if media_type == "image/png":
                _check_png(self._data)
            elif media_type == "image/jpeg" and self._data.count(_JPEG_SCAN) > _MOST_SCANS:
                raise ValueError(f"it has more than {_MOST_SCANS} scans")
            with self._open() as opened:
                opened.load()
                if self._is_plain(opened):
                    return self._image
                copy = _upright_and_opaque(opened)
            written = BytesIO()
            if media_type in ("image/jpeg", "image/webp"):  # a photo as PNG is ten times as large
                copy.save(written, "JPEG", quality=95, subsampling=0)
            else:
                copy.save(written, "PNG", compress_level=1)
        return from_bytes(written.getvalue(), self._image.param)

    def _open(self) -> ImageFile:
        return _READERS[self._image.media_type](_Reader(self._data))

    def _is_plain(self, opened: ImageFile) -> bool:
        if opened.format == "JPEG":
            readable = _jpeg_frame(self._data) in _HUFFMAN_FRAMES
        else:
            readable = opened.format == "PNG"
        is_turned = opened.getexif().get(ExifTags.Base.Orientation) in range(2, 9)
        return readable and opened.mode in _PLAIN_MODES and not (is_turned or _has_holes(opened))

    @contextmanager
    def _damage_refused(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            param, reason = self._image.param, ascii(str(error)[:100])[1:-1]
            message = f"{param}: the image is broken or cut short ({reason}). Send it again."
            raise invalid(param, message) from None


def _has_holes(picture: PIL.Image.Image) -> bool:
    if not picture.has_transparency_data:
        return False
    with_alpha = picture if picture.mode in ("LA", "RGBA") else picture.convert("RGBA")
    return with_alpha.getchannel("A").getextrema()[0] == 0


def _upright_and_opaque(picture: PIL.Image.Image) -> PIL.Image.Image:
    ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode == "I;16":  # `convert` would clip it, and not scale it
        picture = picture.point(lambda level: level / 256).convert("L")
    if picture.has_transparency_data and picture.mode != "RGBA":
        picture = picture.convert("RGBA")
    copy = PIL.Image.new("RGB", picture.size, "white")
    copy.paste(picture, mask=picture if picture.mode == "RGBA" else None)
    return copy


def _check_png(data: bytes) -> None:
    """Pillow forgives wrong checksums and missing rows, where engines fail."""
    width, height, depth, colour = struct.unpack_from(">IIBB", data, 16)
    missing = height * (1 + (width * depth * _PNG_CHANNELS[colour] + 7) // 8)
    most_spare = 2 * height + _PIECE  # interlacing adds a little
    inflater = zlib.decompressobj()
    for compressed in _png_pixel_data(data):
        while inflated := inflater.decompress(compressed, _PIECE):
            checkpoint()
            missing, compressed = missing - len(inflated), inflater.unconsumed_tail
            if -missing > most_spare:
                raise ValueError("it has more data than pixels")
        if inflater.unused_data:
            raise ValueError("it has data after its pixels")
    if missing > 0 or not inflater.eof:
        raise ValueError("rows are missing")


def _png_pixel_data(data: bytes) -> Iterator[bytes]:
    at, kind = 8, b""
    while kind != b"IEND":
        checkpoint()
        length, kind = struct.unpack_from(">I4s", data, at) if at + 8 <= len(data) else (0, b"")
        end = at + 8 + length
        if end + 4 > len(data):
            raise ValueError("its end is missing")
        if zlib.crc32(data[at + 4 : end]) != int.from_bytes(data[end : end + 4]):
            raise ValueError("a checksum is wrong")
        if kind == b"IDAT":
            yield data[at + 8 : end]
        at = end + 4


def _jpeg_frame(data: bytes) -> int | None:
    """The marker that says how its pixels are coded. None if stray bytes come before it."""
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF:
        checkpoint()
        if data[at + 1] in _JPEG_FRAMES:
            return data[at + 1]
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return None
