"""Keeps tokens in step with their text, so that no logprob is lost, doubled or sent early."""

from gateway.core.events import Token


class PendingTokens:
    """Tokens whose text may still be cut. Positions count back from the end of the text."""

    def __init__(self) -> None:
        self.tokens: list[Token] = []

    def remove(self, after: int, length: int) -> None:
        """Note that `length` characters were cut, with `after` characters behind them."""
        emptied = False
        for token in reversed(self.tokens):
            text = token.visible_text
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
        keep = len(self.tokens)
        if held is not None:
            while keep:
                token = self.tokens[keep - 1]
                if held <= 0 and (token.text or token.special):
                    break
                held -= len(token.visible_text)
                keep -= 1
        released, self.tokens = self.tokens[:keep], self.tokens[keep:]
        return released
