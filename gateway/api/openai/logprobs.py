"""Logprobs as chat and Responses send them: each beside the text that its token spells."""

from collections import deque
from collections.abc import Sequence

from gateway.core.events import Token
from gateway.core.request import Json


def shown_tokens(tokens: Sequence[Token]) -> list[Token]:
    """Without special tokens, and without those that lay wholly inside a stop."""
    return [token for token in tokens if token.shown != ""]


def entry(token: Token) -> Json:
    return _scored(token) | {"top_logprobs": [_scored(one) for one in token.top]}


def _scored(token: Token) -> Json:
    utf8 = list(token.text.encode()) if token.utf8 is None else token.utf8
    return {"token": token.text, "logprob": token.logprob, "bytes": utf8}


class LogprobQueue:
    """Deals one choice's tokens out to its text, which calls may divide into several parts."""

    def __init__(self) -> None:
        self._tokens: deque[Token] = deque()
        self._uncovered = 0  # characters that have been sent without their tokens

    def add(self, tokens: Sequence[Token]) -> None:
        self._tokens += tokens

    def take(self, text: str = "", all_left: bool = False) -> list[Token]:
        """The shown tokens of this text, and of earlier text whose tokens came late.

        A token comes after its text when the rest of it could have begun a marker.
        """
        self._uncovered += len(text)
        taken = []
        while self._tokens and (all_left or self._uncovered > 0):
            taken.append(self._tokens.popleft())
            self._uncovered -= len(taken[-1].visible_text)
        return shown_tokens(taken) if taken else []
