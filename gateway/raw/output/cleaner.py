"""Turns one choice's raw tokens into its clean text, true finish reason and token count."""

from collections.abc import Sequence

from gateway.core.errors import nan_output
from gateway.core.events import Cause, Step, Token
from gateway.raw.output.pending import Ledger
from gateway.raw.output.markers import Markers
from gateway.raw.output.scanner import Cut, Ender, Scanner, Spellings, Stripper
from gateway.raw.output.splitter import Splitter


class Cleaner:
    """Text passes the model's end markers, its other markers, the parser, and the caller's stops.

    Markers go first so that a stop such as "|" cannot cut one in half. Stops go last because they
    apply to the answer, not to a thought or a call.
    """

    def __init__(
        self,
        markers: Markers,
        stops: Sequence[str],
        limit: int | None,
        keep_tokens: bool,
        splitter: Splitter | None = None,
    ) -> None:
        self.cause: Cause | None = None
        self.count = 0
        self.thought_count = 0
        self.trimmed = False
        self.stripped = False
        self.problem: str | None = None
        self._markers = markers
        self._stops = stops
        self._limit = float("inf") if limit is None else limit
        self._ledger = Ledger() if keep_tokens else None
        self._splitter = splitter
        self._spoke = False
        self._inside_character = False
        self._held = 0
        self._parsed = 0  # characters that went into the parser and have not come out
        # Special tokens that go on as text: the parser's, and any in a stop like "<|turn|>user".
        self._spelled = markers.parsed
        ends, stripped = markers.end_spellings, markers.stripped_spellings
        if early := [stop for stop in stops if stop in markers.stripped or markers.inside(stop)]:
            in_stops = {marker for stop in early for marker in markers.inside(stop)}
            ends = Spellings([*markers.ends, *early])
            stripped = Spellings(markers.stripped | (in_stops - markers.parsed))
            self._spelled |= in_stops
        self._marker_scanners = Ender(ends), Stripper(stripped)
        self._stopper = Ender(Spellings(stops)) if stops else None
        self._initials = stripped.initials.union(*[stop[0] for stop in stops])
        self._alert: frozenset[str] | None = None  # text without these needs no scanning
        self._settle()

    @property
    def empty(self) -> bool:
        """No text and no call, and nothing that the caller asked for explains it."""
        splitter = self._splitter
        if self._spoke or self.cause == "stop" or self._limit == 0 or (splitter and splitter.calls):
            return False
        unfinished = self._inside_character or self._parsed or (splitter and splitter.reasoned)
        return not (self.cause == "length" and unfinished)

    def feed(self, step: Step) -> str:
        """Return the text that is now certain. Once `cause` is set, the answer is over."""
        text = ""
        specials, ledger = self._markers.specials, self._ledger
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
            elif self._alert is None or not self._alert.isdisjoint(piece):
                text += self._scan(piece, token.span)
            elif piece:  # most tokens end here
                text += piece
                continue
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
        return self._ledger.release(None if self.cause else self._held)

    def _special(self, token: Token) -> str:
        if not token.text and token.id is not None:
            token.text = self._markers.specials.get(token.id, "")
        token.special = True
        verbatim = self._splitter and self._splitter.parser.idle_unless == frozenset()
        if token.text in self._spelled and not (verbatim and token.text in self._markers.parsed):
            return self._scan(token.text, token.span)
        token.shown, self.stripped = "", True
        if token.text in self._stops:
            return self._end("stop")
        return self._end("eos") if token.text in self._markers.ends else ""

    def _end(self, cause: Cause) -> str:
        self.cause = cause
        return self._scan("", 0) if self._alert is None or self._parsed else ""

    def _scan(self, text: str, span: int) -> str:
        self._held = 0
        for scanner in self._marker_scanners:
            text = self._through(scanner, text)
            text += scanner.flush() if self.cause else ""
            self._held += len(scanner.held)
        if self._splitter:
            text = self._split(self._splitter, text, span)
        elif self._stopper:
            text = self._through(self._stopper, text)
        if self._stopper:
            text += self._stopper.flush() if self.cause else ""
            self._held += len(self._stopper.held)
        self._settle()
        return text

    def _settle(self) -> None:
        idle = self._splitter.parser.idle_unless if self._splitter else self._initials
        self._alert = None if self._held or idle is None else idle | self._initials

    def _through(self, scanner: Scanner, text: str) -> str:
        """What earlier stages hold comes after this text, which places cuts for the ledger."""
        cuts: list[Cut] = []
        text = scanner.feed(text, cuts)
        if scanner.match in self._stops:
            self.cause, self.trimmed = "stop", True
        elif cuts:
            self.cause, self.stripped = "eos" if scanner.match else self.cause, True
        if self._ledger is not None:
            for after, length in cuts:
                self._ledger.remove(after + self._held, length)
            if scanner.match:
                self._ledger.remove(0, self._held)
        return text

    def _split(self, splitter: Splitter, text: str, span: int) -> str:
        parser = splitter.parser
        undecided, was_thinking = parser.held + len(text), parser.thinking
        pieces = parser.feed(text)
        self.thought_count += span if was_thinking or parser.thinking else 0
        if parser.problem:  # nothing that follows can mend it
            self.cause = self.cause or "eos"
        if self.cause:
            pieces += parser.finish(cut=self.cause == "length")
            self.problem = parser.problem
        held = 0 if self.cause else parser.held
        kept = sum(len(piece) for kind, piece in pieces if kind == "content")
        self._parsed += len(text) - kept
        self._held += held
        if self._ledger is not None:
            behind = kept if pieces and pieces[-1].kind == "content" else 0
            self._ledger.remove(self._held + behind, max(0, undecided - held - kept))
        content = ""
        for kind, piece in pieces:
            if kind == "content":
                content += self._through(self._stopper, piece) if self._stopper else piece
                if self._stopper and self._stopper.match:
                    self.problem = None  # in text that the stop has cut off
                    break
            elif not splitter.add(kind, piece):
                self.cause, self.problem = "eos", None
                break
        return content
