"""Reads a compressed reply. The gateway asks for none, but some proxies compress regardless."""

import zlib

from gateway.core.errors import BackendFault, backend_error

_PIECE_BYTES = 64 * 1024
_GZIP = 16 + zlib.MAX_WBITS
_BARE_DEFLATE = -zlib.MAX_WBITS


class Inflater:
    """Gives its output in small pieces, since one byte may stand for a thousand."""

    def __init__(self, encoding: str) -> None:
        if encoding not in ("gzip", "x-gzip", "deflate"):
            raise BackendFault(
                "backend_error",
                "The backend's reply is compressed in a way that the gateway cannot read. Have "
                "the backend or its proxy send gzip, deflate or no compression.",
                f"Content-Encoding: {encoding[:50]!r}",
            )
        self._deflate = encoding == "deflate"
        self._stream: zlib._Decompress | None = None
        self._input = b""

    @property
    def backlog(self) -> bool:
        return bool(self._input)

    def feed(self, data: bytes) -> None:
        self._input += data

    def take(self) -> bytes:
        """The next piece; empty when more has to be fed."""
        while True:
            if self._stream is None or self._stream.eof:  # gzip may hold several members
                if not self._input:
                    return b""
                self._stream = zlib.decompressobj(self._format())
            try:
                piece = self._stream.decompress(self._input, _PIECE_BYTES)
            except zlib.error as error:
                raise backend_error("sent a damaged compressed reply", repr(error)) from None
            self._input = self._stream.unused_data or self._stream.unconsumed_tail
            if piece or not self._stream.eof:
                return piece

    def finish(self) -> None:
        """The body has ended, and all of it was taken."""
        if self._stream is not None and not self._stream.eof:
            raise backend_error("sent a damaged compressed reply", "it is cut short")

    def _format(self) -> int:
        if not self._deflate:
            return _GZIP
        # Some servers leave out the zlib header that HTTP's "deflate" should have.
        return zlib.MAX_WBITS if self._input[0] & 0x0F == zlib.DEFLATED else _BARE_DEFLATE


def inflater_for(content_encoding: str) -> Inflater | None:
    encoding = content_encoding.strip().lower()
    return None if encoding in ("", "identity") else Inflater(encoding)
