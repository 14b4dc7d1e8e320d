"""Matches an engine's text to its tokens, where it sends the two separately.

The text is the truth. A token's own spelling is not: part of a character reads as U+FFFD or as
nothing, SentencePiece loses a leading space, and a special token is not in the text at all.
"""

import codecs
import re

from gateway.core.events import Token

BROKEN = "\ufffd"

_SPECIAL_SHAPE = re.compile(r"<.+>|\[.+\]")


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
    """Split the bytes by size. That is exact where each U+FFFD stands for one byte."""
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
