"""PNG and JPEG files, cut down to what their pixels need.

Pillow unpacks the rest as it opens a file, and a little of that can fill gigabytes. A damaged
file raises ValueError here, or `struct.error` or `zlib.error`.
"""

import struct
import zlib
from typing import NamedTuple

from gateway.core.checkpoint import checkpoint

_MOST_PARTS = 16_384  # chunks or segments
_PNG_NEEDS = (b"IHDR", b"PLTE", b"tRNS")
_PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type
_PIECE = 2**20
_SCAN, _EXIF = 0xDA, 0xE1
_JPEG_METADATA = frozenset({*range(0xE1, 0xEE), 0xEF, 0xFE})  # 0xE0 and 0xEE name the colours
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_MOST_SCANS = 100  # a progressive JPEG has about ten, and each costs a pass over all its pixels
_ORIENTATION = 0x0112


class Bare(NamedTuple):
    data: bytes
    exif: bytes = b""
    is_common: bool = False  # every engine's decoder reads this kind of file


def bare_png(data: bytes) -> Bare:
    chunks: dict[bytes, list[bytes]] = {}
    at, kind = 8, b""
    for _ in range(_MOST_PARTS):
        checkpoint()
        length, kind = struct.unpack_from(">I4s", data, at) if at + 8 <= len(data) else (0, b"")
        end = at + 8 + length
        if end + 4 > len(data):
            raise ValueError("its end is missing")
        if zlib.crc32(data[at + 4 : end]) != int.from_bytes(data[end : end + 4]):
            raise ValueError("a checksum is wrong")
        chunks.setdefault(kind, []).append(data[at + 8 : end])
        at = end + 4
        if kind == b"IEND":
            break
    else:
        raise ValueError("it has too many chunks")
    if data[12:16] != b"IHDR" or len(chunks[b"IHDR"]) > 1:
        raise ValueError("it does not begin with its one header")
    kept = [_chunk(kind, chunks[kind][0]) for kind in _PNG_NEEDS if kind in chunks]
    kept += [_chunk(b"IDAT", b"".join(chunks.get(b"IDAT", ()))), _chunk(b"IEND", b"")]
    return Bare(b"".join([data[:8], *kept]), chunks.get(b"eXIf", [b""])[0], True)


def _chunk(kind: bytes, content: bytes) -> bytes:
    return len(content).to_bytes(4) + kind + content + zlib.crc32(kind + content).to_bytes(4)


def check_png_rows(bare: bytes) -> None:
    """Pillow forgives missing rows, where engines fail."""
    width, height, depth, colour = struct.unpack_from(">IIBB", bare, 16)
    missing = height * (1 + (width * depth * _PNG_CHANNELS[colour] + 7) // 8)
    most_spare = 2 * height + _PIECE  # interlacing adds a little
    at = 8
    while bare[at + 4 : at + 8] != b"IDAT":
        at += 12 + int.from_bytes(bare[at : at + 4])
    inflater, compressed = zlib.decompressobj(), bare[at + 8 :]
    while not inflater.eof and (inflated := inflater.decompress(compressed, _PIECE)):
        checkpoint()
        missing, compressed = missing - len(inflated), inflater.unconsumed_tail
        if -missing > most_spare:
            raise ValueError("it has more data than pixels")
    if missing > 0 or not inflater.eof:
        raise ValueError("rows are missing")


def bare_jpeg(data: bytes) -> Bare:
    kept, exif, is_huffman, is_tidy, at = [data[:2]], b"", False, True, 2
    for _ in range(_MOST_PARTS):
        checkpoint()
        if at + 4 > len(data):
            raise ValueError("its end is missing")
        first, marker, length = struct.unpack_from(">BBH", data, at)
        if first != 0xFF or marker == 0xFF:  # padding, which not every decoder passes over
            at, is_tidy = at + 1, False
            continue
        if marker == _SCAN:
            if data.count(data[at : at + 2], at) > _MOST_SCANS:
                raise ValueError(f"it has more than {_MOST_SCANS} scans")
            return Bare(b"".join([*kept, data[at:]]), exif, is_huffman and is_tidy)
        if marker < 0xC0 or 0xD0 <= marker <= 0xD9 or marker == 0xC8 or 0xF0 <= marker <= 0xFD:
            break  # Pillow would read on inside these, as if they had no length
        segment = data[at : at + 2 + length]
        if marker == _EXIF and segment[4:8] == b"Exif":
            exif = exif or segment[4:]
        if marker not in _JPEG_METADATA:
            kept.append(segment)
        is_huffman |= marker in _HUFFMAN_FRAMES
        at += 2 + length
    raise ValueError("its header leads to no pixels")


def orientation(exif: bytes) -> int:
    """As Exif numbers it. 1 is upright, and is also what a damaged record means."""
    exif = exif.removeprefix(b"Exif\0\0")
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (start,) = struct.unpack_from(f"{order}I", exif, 4)
        (count,) = struct.unpack_from(f"{order}H", exif, start)
        for at in range(start + 2, start + 2 + 12 * count, 12):
            tag, value = struct.unpack_from(f"{order}H6xH", exif, at)
            if tag == _ORIENTATION:
                return int(value)
    except struct.error:
        pass
    return 1
