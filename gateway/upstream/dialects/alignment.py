"""Matches an engine's text to its tokens, where it sends the two separately.

The engine's text is trusted over its spelling of each token. In a token's spelling, part of a
character reads as U+FFFD or as nothing, and SentencePiece loses a leading space. A special token
has a spelling, but is not in the text at all. The text itself can be wrong near characters that
are split over tokens, and there it is mended from the tokens' ids.
"""

import codecs
import re

from gateway.core.events import Cause, Token
from gateway.core.request import BackendCall

BROKEN = "\ufffd"

_SPECIAL_SHAPE = re.compile(r"<.+>|\[.+\]")
_MOST_HELD = 32  # the most tokens that wait, so that a run of split characters still streams
_STRAY_BYTES = "".join(map(chr, range(0xDC80, 0xDD00)))  # as "surrogateescape" writes them


class Aligner:
    """Aligns one answer, with the same result however it is split into records.

    Engines keep text back while it ends in U+FFFD, so its tokens wait here until it comes.
    Tokens that come with no spelling need `spelled=False` and a vocabulary.
    """

    def __init__(self, call: BackendCall, spelled: bool = True) -> None:
        self._vocabulary = call.vocabulary
        self._ignores_text = _prompt_ends_broken(call)
        self._spelled = spelled
        self._utf8 = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._tokens: list[Token] = []
        self._text = ""
        self._pieces: list[str] = []  # what each waiting token adds, going by its id
        self._owed = ""  # text that is still to come for tokens that could not wait for it
        self._ends_in_ascii = True
        self._started = call.vocabulary is None  # without a vocabulary, the start cannot be mended

    def feed(self, tokens: list[Token], text: str, end: Cause | None) -> list[Token]:
        """The tokens whose text is now known."""
        plain = self._started and self._ends_in_ascii and not (self._tokens or self._ignores_text)
        if plain and _add_up(tokens, text):
            return tokens
        pieces = self._spell(tokens)
        if self._ignores_text:
            text = _readable("".join(pieces))
        self._pieces += pieces
        self._tokens += tokens
        self._text += text
        if not end and self._must_wait(tokens, text):
            return []
        if not self._started:
            self._mend_the_start()
        if end:
            self._mend_the_end(end)
        return self._release()

    def _spell(self, tokens: list[Token]) -> list[str]:
        vocabulary, pieces = self._vocabulary, []
        for token in tokens:
            if vocabulary is None or token.id is None:
                self._vocabulary, self._ignores_text, self._started = None, False, True
                return []
            special = vocabulary.specials.get(token.id)
            data = b"" if special else vocabulary.bytes_of(token.id) or b""
            pieces.append(self._utf8.decode(data))
            if data:
                self._ends_in_ascii = data[-1] < 0x80
            if not self._spelled:
                token.text = special or data.decode(errors="replace")
        return pieces

    def _must_wait(self, tokens: list[Token], text: str) -> bool:
        waiting = len(self._tokens) - len(tokens)
        if waiting >= _MOST_HELD or any(token.logprob is None for token in tokens):
            return False
        if self._text.endswith(BROKEN):  # only what follows tells whether it is a cut character
            return True
        if not tokens:
            return not text
        last = tokens[-1]
        if self._is_special(last):  # it cannot complete a character
            return len(self._tokens) > 1 and not self._text
        if last.text and not last.text.endswith(BROKEN):
            return False
        if len(tokens) > 1 or not text:
            return True
        return bool(last.text) and text[-1].isascii()  # only what precedes the character came

    def _is_special(self, token: Token) -> bool:
        return self._vocabulary is not None and token.id in self._vocabulary.specials

    def _mend_the_start(self) -> None:
        """SGLang's Rust front end decodes without the prompt, which loses a first space."""
        written, certain = "".join(self._pieces), self._text.rstrip(BROKEN)
        self._started = bool(written)
        lost_one = _indent(written) == _indent(certain) + 1 and written.startswith(" " + certain)
        if lost_one and (certain or written == " "):
            self._text = " " + self._text

    def _mend_the_end(self, end: Cause) -> None:
        """Drop a cut character, but no whole one, not even a U+FFFD that the model wrote.

        vLLM's Python front end never sends a final U+FFFD. Others send some for a cut character.
        """
        if self._vocabulary is None:
            self._text = self._text.rstrip(BROKEN) if end == "length" else self._text
            return
        for at in reversed(range(len(self._pieces))):
            self._pieces[at] = self._pieces[at].rstrip(_STRAY_BYTES)
            if self._pieces[at]:
                break
        written = self._owed + "".join(map(_readable, self._pieces))
        certain = self._text.rstrip(BROKEN)
        continues = not self._ends_in_ascii and written.startswith(certain)
        self._text = written if continues or _garbled(self._text, written) else certain

    def _release(self) -> list[Token]:
        tokens, text, pieces = self._tokens, self._text, list(map(_readable, self._pieces))
        self._tokens, self._text, self._pieces = [], "", []
        if self._vocabulary is None:
            return align(tokens, text)
        written = self._owed + "".join(pieces)
        text = written if _garbled(text, written) else text
        exact = written == text and not self._owed
        behind = not self._ends_in_ascii and written.startswith(text)
        self._owed = written[len(text) :] if behind else ""
        if not exact:
            return align(tokens, text)
        for token, piece in zip(tokens, pieces, strict=True):
            token.special = self._is_special(token)
            token.text = token.text if token.special else piece
        return tokens


def _add_up(tokens: list[Token], text: str) -> bool:
    """Whether each spelling is whole and right, as in most records."""
    pieces = [token.text for token in tokens]
    return "".join(pieces) == text and all(pieces) and BROKEN not in text


def _prompt_ends_broken(call: BackendCall) -> bool:
    """Whether the prompt ends in U+FFFD or inside a character.

    vLLM then repeats the whole prompt in its text, and SGLang loses the start of the answer.
    """
    if (vocabulary := call.vocabulary) is None or call.prompt.ids is None:
        return False
    last = [id for id in call.prompt.ids.last(16) if id not in vocabulary.specials]
    data = b"".join([vocabulary.bytes_of(id) or b"" for id in last[-4:]])
    return data.decode(errors="replace").endswith(BROKEN)


def _garbled(text: str, written: str) -> bool:
    """Whether the engine's `text` has U+FFFD where the ids spell real characters.

    SentencePiece decodes a whole run of byte tokens as U+FFFD if one of them is invalid. SGLang
    causes that when it decodes from a point in the prompt that lies inside a character.
    """
    if text.count(BROKEN) <= written.count(BROKEN):
        return False
    return text.encode("ascii", "ignore") == written.encode("ascii", "ignore")


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip(" "))


def _readable(piece: str) -> str:
    return piece.encode(errors="surrogateescape").decode(errors="replace")


def align(tokens: list[Token], text: str) -> list[Token]:
    """Give each token its part of the text, so that those not special add up to all of it."""
    if BROKEN not in text and text == "".join([token.text for token in tokens]):
        return tokens
    at = 0
    unplaced: list[Token] = []  # these share the text up to the next token that is found
    least = most = 0  # bounds on that text's size in bytes
    for token in tokens:
        piece = token.text
        whole = piece and BROKEN not in piece
        start = at + len(text[at : at + least].encode()[:least].decode(errors="ignore"))
        found = text.find(piece, start, at + most + 1 + len(piece)) if whole else -1
        if found >= 0:
            if unplaced:
                _share(unplaced, text[at:found])
            else:
                token.text = text[at:found] + piece
            at, unplaced, least, most = found + len(piece), [], 0, 0
        elif whole and _SPECIAL_SHAPE.fullmatch(piece):
            token.special = True
        else:
            unplaced.append(token)
            least += 0 if whole else _size(piece)
            most += _size(piece) + 1
    if unplaced:
        _share(unplaced, text[at:])
    elif rest := text[at:]:  # held back from an earlier record
        if ordinary := [token for token in tokens if not token.special]:
            ordinary[-1].text += rest
        else:
            tokens.insert(0, Token(rest, span=0))
    return tokens


def _size(piece: str) -> int:
    return len(piece.replace(BROKEN, "?").encode())


def _share(tokens: list[Token], text: str) -> None:
    """Divides the text's bytes among the tokens, in proportion to the sizes of their spellings.

    That is exact where each U+FFFD stands for one byte.
    """
    data = text.encode()
    sizes = [_size(token.text) or 1 for token in tokens]
    total = sum(sizes)
    decoder = codecs.getincrementaldecoder("utf-8")()
    seen = start = 0
    for token, size in zip(tokens, sizes, strict=True):
        seen += size
        end = max(seen, seen * len(data) // total)
        token.text = decoder.decode(data[start:end])
        if token.id is None and total == len(data):
            token.utf8 = list(data[start:end])
        start = end
