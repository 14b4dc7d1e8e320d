"""How vLLM and SGLang turn tokens into text, faults included. A piece is one token's bytes."""

from itertools import groupby

from tests.support.model import SPECIAL_TOKENS, VOCABULARY, TinyModel

BROKEN = "\ufffd"


def vocabulary_of(model):
    """Each id's piece. A SentencePiece model has its own; the tiny one is byte-level."""
    return getattr(model, "pieces", VOCABULARY if isinstance(model, TinyModel) else ())


def is_sentencepiece(model):
    return hasattr(model, "pieces")


def ordinary_pieces(model, ids):
    vocabulary = vocabulary_of(model)
    specials = len(getattr(model, "special_tokens", SPECIAL_TOKENS))
    return [vocabulary[id] for id in ids if specials <= id < len(vocabulary)]


def is_byte(piece):
    return len(piece) == 1 and not piece.isascii()


def decode(model, pieces):
    """SentencePiece drops the first space, and gives up on a run of bytes if any is wrong."""
    if not is_sentencepiece(model):
        return b"".join(pieces).decode(errors="replace")
    text = ""
    for _, run in groupby(pieces, is_byte):
        data = b"".join(run)
        try:
            text += data.decode()
        except UnicodeDecodeError:
            text += BROKEN * len(data)
    return text.removeprefix(" ")


class Detokenizer:
    """New text is what the new pieces add to the decoding of those before them."""

    def __init__(self, model, before=(), waiting=()):
        self._model = model
        self._before = list(before)
        self._waiting = list(waiting)

    def add(self, piece):
        if piece:
            self._waiting.append(piece)

    def peek(self):
        known = decode(self._model, self._before)
        return decode(self._model, self._before + self._waiting)[len(known) :]

    def take(self):
        """Nothing while the text ends in U+FFFD."""
        text = self.peek()
        if not text or text.endswith(BROKEN):
            return ""
        self._before, self._waiting = self._waiting, []
        return text
