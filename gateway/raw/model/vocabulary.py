"""The model's own tokenizer, run in this process."""

import hashlib
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from tokenizers import CompiledTokenizer, Encoding, Tokenizer

from gateway.core.checkpoint import checkpoint
from gateway.core.errors import SetupError, invalid
from gateway.raw.infill import inside_markers

# A byte-level vocabulary writes printable bytes as themselves, and numbers the rest from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - {*_PRINTABLE}))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_WINDOW = 128 * 1024  # characters
_LONG_WORD_BYTES, _LONGEST_WORD_BYTES = 512 * 1024, 4 * 1024 * 1024


def _uncompiled(source: str) -> Tokenizer:
    tokenizer = Tokenizer.from_str(source)
    tokenizer.truncation = tokenizer.padding = None
    return tokenizer


def _huge_word_bytes(text: str) -> int:
    """The longest run without a space or newline, or of white space alone, in whole windows."""
    longest = run = 0
    for start in range(0, len(text) - _WINDOW, _WINDOW):
        part = text[start : start + _WINDOW]
        has_break = (" " in part or "\n" in part) and not part.isspace()
        run = 0 if has_break else run + len(part.encode())
        longest = max(longest, run)
    return longest


def _may_cover(token: str, spelling: str) -> bool:
    """Whether a match of the token could take in the first character of the spelling."""
    if spelling in token:
        return True
    return spelling[0] in token[1:] and any(
        spelling.startswith(token[start:]) for start in range(1, len(token))
    )


class Vocabulary:
    def __init__(self, path: Path) -> None:
        try:
            source = path.read_text(encoding="utf-8-sig")
            tokenizer = _uncompiled(source)
            self._tokenizer = tokenizer.compile()
        except Exception as error:  # the library raises plain Exception
            raise SetupError(f"cannot load {path}: {error}") from None
        self._path, self._source_hash = path, hash(source)
        self._one_at_a_time = threading.Lock()
        self._byte_level = "ByteLevel" in repr(tokenizer.decoder)
        self._added = dict(self._tokenizer.added_tokens.items())
        self.specials = {id: token.content for id, token in self._added.items() if token.special}
        self.added = frozenset(token.content for token in self._added.values())
        self._inside_markers = inside_markers(self.added, {*self.specials.values()})
        self.size: int = self._tokenizer.get_vocab_size()
        self._bytes: dict[int, bytes | None] = {}  # no larger than the vocabulary
        self._newline = self.encode("\n")

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._encode(text, add_special_tokens, plain=False).ids

    def count(self, text: str) -> int:
        return len(self._encode(text, False, plain=False))

    def _encode(self, text: str, add_special_tokens: bool, plain: bool) -> Encoding:
        def encode(tokenizer: CompiledTokenizer) -> Encoding:
            return tokenizer.encode(
                text, add_special_tokens=add_special_tokens, encode_special_tokens=plain
            )

        if len(text) <= _WINDOW or (size := _huge_word_bytes(text)) <= _LONG_WORD_BYTES:
            return encode(self._tokenizer)
        if size > _LONGEST_WORD_BYTES:
            raise invalid(None, "The text runs on for over 4 MiB without a space. Shorten that.")
        with self._one_at_a_time:
            checkpoint()
            return encode(self._disposable())

    def _disposable(self) -> CompiledTokenizer:
        """A tokenizer keeps its buffers, which take 35 times the bytes of its longest word."""
        with suppress(OSError, UnicodeError):
            if hash(source := self._path.read_text(encoding="utf-8-sig")) == self._source_hash:
                return _uncompiled(source).compile()
        return self._tokenizer

    def encode_plain(self, text: str, first: bool) -> list[int]:
        """Special tokens' spellings are ordinary text here."""
        opening, *rest = self._inside_markers.split(text) if self._inside_markers else [text]
        continues = not (first or self._byte_level) and self._marks_only_the_start()
        ids = self._plain(opening, continues)
        for piece in rest:
            checkpoint()
            ids += self._plain(piece, continues=True)
        return ids

    def _plain(self, text: str, continues: bool) -> list[int]:
        """SentencePiece must put no space before a text that `continues` another."""
        if continues and not self._byte_level:
            ids = self._encode("\n" + text, False, plain=True).ids
            if ids[: len(self._newline)] == self._newline:
                return ids[len(self._newline) :]
        return self._encode(text, False, plain=True).ids

    def _marks_only_the_start(self) -> bool:
        """Whether SentencePiece adds its leading "▁" at the start, but not after special tokens."""
        special = next(iter(self.specials.values()), "")
        return self.encode(special + "a")[1:] != self.encode("a")

    def seam_id(self, spelling: str) -> int | None:
        """The token's id, if the texts before it and from it on are tokenized independently."""
        if spelling[0].isalnum() or spelling[0].isspace() or spelling[0] == "_":
            return None  # a neighbour may take spaces, or need the end of a word
        found = None
        for id, token in self._added.items():
            if token.content == spelling and not (
                token.lstrip or token.single_word or token.normalized
            ):
                found = id
            elif _may_cover(token.content, spelling):
                return None
        return found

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


_loaded: WeakValueDictionary[bytes, Vocabulary] = WeakValueDictionary()
_loading = threading.Lock()


def load_vocabulary(path: Path) -> Vocabulary:
    """One for all equal files, while it is in use: versions of a model seldom differ in this.

    Each costs tens of megabytes, and parsing it holds up running streams.
    """
    try:
        digest = hashlib.sha256(path.read_bytes()).digest()
    except OSError as error:
        raise SetupError(f"cannot load {path}: {error}") from None
    with _loading:
        vocabulary = _loaded[digest] = _loaded.get(digest) or Vocabulary(path)
    return vocabulary
