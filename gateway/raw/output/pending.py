"""Keeps tokens in step with their text, so that no logprob is lost, doubled or sent early."""

from gateway.core.events import Token


def visible_text(token: Token) -> str:
    return token.text if token.shown is None else token.shown


class Ledger:
    """Tokens whose text may still be cut. Positions count back from the end of the text."""

    def __init__(self) -> None:
        self.pending: list[Token] = []

    def remove(self, after: int, length: int) -> None:
        """Note that `length` characters were cut, with `after` characters behind them."""
        emptied = False
        for token in reversed(self.pending):
            text = visible_text(token)
            if not text:
                if emptied:  # the leading bytes of a character go where the character goes
                    token.shown = ""
            elif not length:
                break
            elif after >= len(text):
                after -= len(text)
            else:
                end = len(text) - after
                start = max(0, end - length)
                token.shown = text[:start] + text[end:]
                after, length, emptied = 0, length - (end - start), not token.shown

    def release(self, held: int | None) -> list[Token]:
        """The tokens that lie before the last `held` characters; with None, all of them."""
        keep = len(self.pending)
        if held is not None:
            while keep:
                token = self.pending[keep - 1]
                if held <= 0 and (token.text or token.special):
                    break
                held -= len(visible_text(token))
                keep -= 1
        released, self.pending = self.pending[:keep], self.pending[keep:]
        return released
