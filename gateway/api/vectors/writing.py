"""An embeddings reply. It may be tens of megabytes, so each piece is made as it is sent."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import orjson
from pybase64 import b64encode

from gateway.api.http.exchange import Exchange
from gateway.core import floats
from gateway.core.request import Json

_PIECE_BYTES = 256 * 1024  # as numbers, they take about a millisecond to write
_PIECES_HELD = 3  # one in the server's buffer, one that waits for it, and the next
_BYTES_AS_NUMBER = 23


async def send_vectors(
    exchange: Exchange, vectors: Sequence[bytes], as_base64: bool, rest: Json
) -> None:
    """The vectors are of one length. `rest` has the reply's fields beside `data`."""
    encode: Callable[[bytes], bytes]
    if as_base64:
        encode, quote, each = b64encode, b'"', len(b64encode(vectors[0]))
    else:
        encode, quote, each = _as_numbers, b"", floats.width(vectors[0]) * _BYTES_AS_NUMBER
    step = max(1, _PIECE_BYTES // each)
    exchange.holding.add(each * min(len(vectors), _PIECES_HELD * step))
    frames = _frames(len(vectors), quote, rest)
    pieces = _pieces(vectors, frames, encode, step)
    if len(vectors) <= step:
        await exchange.respond_in_pieces(200, [whole := next(pieces)], len(whole))
    elif as_base64:
        await exchange.respond_in_pieces(200, pieces, sum(map(len, frames)) + each * len(vectors))
    else:
        await exchange.respond_while_writing(200, pieces)


def _frames(count: int, quote: bytes, rest: Json) -> list[bytes]:
    """The JSON before each vector, and that after the last."""
    opening, closing = b'{"object":"embedding","index":%d,"embedding":' + quote, quote + b"}"
    between = closing + b"," + opening
    return [
        b'{"object":"list","data":[' + opening % 0,
        *[between % index for index in range(1, count)],
        closing + b"]," + orjson.dumps(rest).removeprefix(b"{"),
    ]


def _pieces(
    vectors: Sequence[bytes], frames: list[bytes], encode: Callable[[bytes], bytes], step: int
) -> Iterator[bytes]:
    for start in range(0, len(vectors), step):
        end = start + step
        pairs = zip(frames[start:end], map(encode, vectors[start:end]), strict=False)
        ending = frames[-1:] if end >= len(vectors) else []
        yield b"".join([*chain.from_iterable(pairs), *ending])


def _as_numbers(vector: bytes) -> bytes:
    return orjson.dumps(floats.unpack(vector))
