"""Keeps tokens in step with their text, so that no logprob is lost, doubled or sent early."""

from collections import deque

from gateway.core.events import Token


class PendingTokens:
    """Tokens whose text may still be cut.

    A cut only changes a list of spans. Each token is compared with that once, as it leaves.
    """

    def __init__(self) -> None:
        self.tokens: deque[Token] = deque()
        self.behind = False  # more could be released at once
        self._spans: deque[tuple[int, int]] = deque()  # of the tokens' text that is not cut
        self._kept = 0  # their total length
        self._start = 0  # where the first token's text begins
        self._end = 0  # how far the text has been read
        self._leading: list[Token] = []  # the first bytes of a character
        self._ready: deque[Token] = deque()

    def read(self, length: int) -> None:
        """Note that so many more characters of the tokens have been read."""
        if length:
            spans, start = self._spans, self._end
            if spans and spans[-1][1] == start:
                start = spans.pop()[0]
            self._end += length
            self._kept += length
            spans.append((start, self._end))

    def remove(self, after: int, length: int) -> None:
        """Note that `length` characters were cut, with `after` characters behind them."""
        spans, later = self._spans, []
        while length and spans:
            start, end = spans.pop()
            passed = min(after, end - start)
            cut = min(length, end - start - passed)
            if passed:
                later.append((end - passed, end))
            if start < end - passed - cut:
                spans.append((start, end - passed - cut))
            after, length, self._kept = after - passed, length - cut, self._kept - cut
        spans.extend(reversed(later))

    def release(self, held: int | None, most: int) -> list[Token]:
        """Up to `most` tokens that lie before the last `held` characters; with None, any."""
        ready = self._ready
        self.behind = bool(ready) or all(self._settle_first(held) for _ in range(most + 1))
        released = [ready.popleft() for _ in range(min(most, len(ready)))]
        self.behind = self.behind or bool(ready)
        return released

    def _settle_first(self, held: int | None) -> bool:
        """Decides what is shown of the first token, unless it has to wait."""
        if not self.tokens:
            if held is None:
                self._ready += self._leading
                self._leading = []
            return False
        token = self.tokens[0]
        if not (token.text or token.special):
            self._leading.append(self.tokens.popleft())
            return True
        text = token.visible_text
        end = self._start + len(text)
        shown = self._left_of(text)
        if held is not None and (end > self._end or len(shown) > max(0, self._kept - held)):
            return False
        if shown != text:
            token.shown = shown
            for one in () if shown else self._leading:  # they go where their character goes
                one.shown = ""
        self._forget_before(end)
        self._kept -= len(shown)
        self._ready += self._leading
        self._ready.append(self.tokens.popleft())
        self._leading.clear()
        return True

    def _left_of(self, text: str) -> str:
        """What the cuts have left of the first token's text."""
        pieces, offset = [], self._start
        for start, end in self._spans:
            if start >= offset + len(text):
                break
            pieces.append(text[max(0, start - offset) : end - offset])
        return "".join(pieces)

    def _forget_before(self, offset: int) -> None:
        spans, self._start = self._spans, offset
        while spans and spans[0][1] <= offset:
            spans.popleft()
        if spans and spans[0][0] < offset:
            spans[0] = offset, spans[0][1]
