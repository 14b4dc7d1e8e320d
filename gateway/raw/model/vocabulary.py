"""The model's own tokenizer, run in this process."""

import re
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from gateway.core.errors import SetupError

# A byte-level vocabulary writes printable bytes as themselves, and numbers the rest from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - {*_PRINTABLE}))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    def __init__(self, path: Path) -> None:
        try:
            tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
            tokenizer.truncation = tokenizer.padding = None
            self._tokenizer = tokenizer.compile()
        except Exception as error:  # the library raises plain Exception
            raise SetupError(f"cannot load {path}: {error}") from None
        self._byte_level = "ByteLevel" in repr(tokenizer.decoder)
        self._added = dict(self._tokenizer.added_tokens.items())
        self.specials = {id: token.content for id, token in self._added.items() if token.special}
        self.size: int = self._tokenizer.get_vocab_size()
        self._bytes: dict[int, bytes | None] = {}  # no larger than the vocabulary
        self._newline = self.encode("\n")

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def encode_plain(self, text: str, first: bool) -> list[int]:
        """Special tokens' spellings are ordinary text here."""

        def encode(text: str) -> list[int]:
            return self._tokenizer.encode(
                text, add_special_tokens=False, encode_special_tokens=True
            ).ids

        if not first and not self._byte_level and self._marks_only_the_start():
            ids = encode("\n" + text)
            if ids[: len(self._newline)] == self._newline:
                return ids[len(self._newline) :]
        return encode(text)

    def _marks_only_the_start(self) -> bool:
        """Whether SentencePiece adds its leading "▁" at the start, but not after special tokens."""
        special = next(iter(self.specials.values()), "")
        return self.encode(special + "a")[1:] != self.encode("a")

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def bytes_of(self, id: int) -> bytes | None:
        """What one token adds to the text, which may be part of a character."""
        if id not in self._bytes and 0 <= id < self.size:
            self._bytes[id] = self._look_up(id)
        return self._bytes.get(id)

    def _look_up(self, id: int) -> bytes | None:
        piece = self._tokenizer.id_to_token(id)
        if piece is None or id in self._added:
            return piece.encode() if piece else None
        if self._byte_level and all(symbol in _BYTE_OF for symbol in piece):
            return bytes(_BYTE_OF[symbol] for symbol in piece)
        if fallback := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        return piece.replace("▁", " ").encode()
