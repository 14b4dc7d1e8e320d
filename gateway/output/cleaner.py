"""Turns one choice's raw tokens into its clean text, true finish reason and token count."""

from collections.abc import Sequence

from gateway.core.errors import GatewayError
from gateway.core.events import Cause, Step, Token
from gateway.output.ledger import Ledger
from gateway.output.markers import Markers
from gateway.output.scanner import Cut, Ender, Scanner, Spellings, Stripper


def nan_output() -> GatewayError:
    return GatewayError(
        "nan_output",
        "The model produced NaN logprobs, so its output is garbage. Use temperature 0 or a "
        "higher one; if it persists, check the backend's weights, dtype and quantization.",
    )


class Cleaner:
    """Text passes three scanners: the model's end markers, its other markers, the caller's stops.

    Markers go first so that a stop such as "|" cannot cut one in half.
    """

    def __init__(
        self, markers: Markers, stops: Sequence[str], limit: int | None, keep_tokens: bool
    ) -> None:
        self.cause: Cause | None = None
        self.count = 0
        self.trimmed = False
        self.stripped = False
        self._markers = markers
        self._stops = stops
        self._limit = float("inf") if limit is None else limit
        self._ledger = Ledger() if keep_tokens else None
        self._spoke = False
        self._inside_character = False
        self._holding = False
        # A stop such as "<|im_start|>user" has to see its marker before that is removed.
        self._markers_in_stops = {marker for stop in stops for marker in markers.inside(stop)}
        self._scanners = self._make_scanners()
        self._initials = markers.stripped_spellings.initials.union(
            *[scanner.spellings.initials for scanner in self._scanners]
        )

    def _make_scanners(self) -> list[Scanner]:
        markers = self._markers
        ends, stripped = markers.end_spellings, markers.stripped_spellings
        if not self._stops:
            return [Ender(ends), Stripper(stripped)]
        early = [s for s in self._stops if s in markers.stripped or markers.inside(s)]
        if early:
            ends = Spellings([*markers.ends, *early])
            stripped = Spellings(markers.stripped | self._markers_in_stops)
        return [Ender(ends), Stripper(stripped), Ender(Spellings(self._stops))]

    @property
    def empty(self) -> bool:
        """No text, and nothing that the caller asked for explains it."""
        cut_character = self.cause == "length" and self._inside_character
        return not (self._spoke or self.cause == "stop" or cut_character or self._limit == 0)

    def feed(self, step: Step) -> str:
        """Return the text that is now certain. Once `cause` is set, the answer is over."""
        text = ""
        specials, initials, ledger = self._markers.specials, self._initials, self._ledger
        for token in step.tokens:
            if self.count >= self._limit:  # TGI's last 1,024-token round can overshoot
                text += self._end("length")
                break
            if token.logprob is None:
                raise nan_output()
            self.count += token.span
            if ledger is not None:
                ledger.pending.append(token)
            piece = token.text
            if token.special or (token.id in specials and piece in ("", specials[token.id or 0])):
                text += self._special(token)
            elif self._holding or not initials.isdisjoint(piece):
                text += self._scan(piece)
            else:
                text += piece
            self._inside_character = not (piece or token.special)
            if self.cause:
                break
        if step.end and not self.cause:
            text += self._end(step.end)
        if text:
            self._spoke = True
        return text

    def take_tokens(self) -> Sequence[Token]:
        """The tokens whose text has all been returned or removed."""
        if self._ledger is None:
            return ()
        held = None if self.cause else sum(len(scanner.held) for scanner in self._scanners)
        return self._ledger.release(held)

    def _special(self, token: Token) -> str:
        if not token.text and token.id is not None:
            token.text = self._markers.specials.get(token.id, "")
        token.special = self.stripped = True
        if token.text in self._markers_in_stops:
            return self._scan(token.text)
        token.shown = ""
        if token.text in self._stops:
            return self._end("stop")
        return self._end("eos") if token.text in self._markers.ends else ""

    def _end(self, cause: Cause) -> str:
        self.cause = cause
        return self._scan("") if self._holding else ""

    def _scan(self, text: str) -> str:
        upstream = 0  # characters that earlier scanners hold come after this one's text
        for scanner in self._scanners:
            cuts: list[Cut] = []
            text = scanner.feed(text, cuts)
            if scanner.match in self._stops:
                self.cause, self.trimmed = "stop", True
            elif cuts:
                self.cause, self.stripped = "eos" if scanner.match else self.cause, True
            if self._ledger is not None:
                for after, length in cuts:
                    self._ledger.remove(after + upstream, length)
                if scanner.match and upstream:
                    self._ledger.remove(0, upstream)
            if self.cause:
                text += scanner.flush()
            upstream += len(scanner.held)
        self._holding = upstream > 0
        return text
