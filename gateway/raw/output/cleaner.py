"""Turns one choice's raw tokens into its clean parts, true finish reason and token count."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from operator import length_hint

from gateway.core.errors import nan_output
from gateway.core.events import Cause, Part, Shortcut, Step, Token, join_parts
from gateway.core.messages import Text
from gateway.raw.output.markers import Markers
from gateway.raw.output.pending import PendingTokens
from gateway.raw.output.scanner import Cut, Ender, Scanner, Stripper
from gateway.raw.output.splitter import Splitter
from gateway.raw.output.stops import Stops
from gateway.raw.parsing import Piece

# Work is counted in characters that had to be scanned.
_WORK_PER_TURN = 768
_WORK_PER_TOKEN = 6
_PLAIN_PER_TURN = 4096  # tokens that need no scanning
_PIECE = 256
_NO_TOKENS: Iterator[Token] = iter(())
_MANY = 16  # tokens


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
        self.stop: str | None = None  # the caller's stop that ended the answer
        self.count = 0
        self.thought_count = 0
        self.trimmed = False
        self.stripped = False
        self.problem: str | None = None
        self.behind = False  # some of the last step is still to be cleaned
        self._markers = markers
        self._stops = Stops(stops, markers)
        self._limit = float("inf") if limit is None else limit
        self._pending = PendingTokens() if keep_tokens else None
        self._splitter = splitter
        self._said = splitter.parser.content if splitter and splitter.parser.reads_markers else None
        self._parts: list[Part] = []  # of the step that is being read
        self._texts: list[str] = []  # and the text that follows them
        self._spoke = False
        self._inside_character = False
        self._held = 0  # characters that a scanner or the parser has not decided on
        self._parsed = 0  # characters that went into the parser and did not come out as text
        self._alert: frozenset[str] | None = None  # text without these needs no scanning
        self._set_alert()
        # What is left of the step: its tokens, one that was taken from them, and its end.
        self._tokens = _NO_TOKENS
        self._token: Token | None = None
        self._step_end: Cause | None = None
        # What is left of the token that is being scanned.
        self._text, self._scanned, self._span = "", 0, 0
        self._unscanned = False
        self._work = 0

    @cached_property
    def _marker_scanners(self) -> tuple[Scanner, Scanner]:
        """Most answers never need them."""
        return Ender(self._stops.ends), Stripper(self._stops.stripped)

    @property
    def empty(self) -> bool:
        """No text and no call, and nothing that the caller asked for explains it."""
        splitter = self._splitter
        if self._spoke or self.cause == "stop" or self._limit == 0 or (splitter and splitter.calls):
            return False
        unfinished = self._inside_character or self._parsed or (splitter and splitter.reasoned)
        return not (self.cause == "length" and unfinished)

    def feed(self, step: Step) -> Sequence[Part]:
        """Return the parts that are now certain. Once `cause` is set, the answer is over.

        One call does about a millisecond's work. If that leaves it `behind`, call `resume`.
        """
        tokens = iter(step.tokens)
        token = None
        if self._splitter and not self.count and step.tokens:
            self._look_at_start(step.tokens[0])
        if len(step.tokens) <= _PLAIN_PER_TURN:
            # The last token of a whole reply is usually its end token.
            text = self._read_whole(step.tokens[:-1]) if len(step.tokens) > _MANY else ""
            if text:
                tokens = iter(step.tokens[-1:])
            more, token = self._read_plain(tokens)
            text += more
            if token is None and not step.end:  # as in most steps
                return [Text(text)] if text else ()
            self._texts.append(text)
        self._tokens, self._token, self._step_end = tokens, token, step.end
        return self.resume()

    def resume(self) -> Sequence[Part]:
        self._work, self.behind = 0, True
        while self.behind and self._work < _WORK_PER_TURN:
            if self._unscanned:
                self._scan_more()
            elif self.cause:
                self.behind = False
            else:
                self._read_on()
        self._close_text()
        parts, self._parts = self._parts, []
        return parts if len(parts) < 2 else join_parts(parts)

    def pass_on(self, token: Token, shortcut: Shortcut) -> bool:
        """Reads the token if it is just more of a text that has begun, and `shortcut` takes it."""
        alert, text = self._alert, token.text
        if alert is None or not self._spoke or self._pending is not None:
            return False
        if token.special or token.logprob is None or token.id in self._markers.specials:
            return False
        is_within_limit = token.span == 1 and self.count < self._limit
        if not (is_within_limit and text and alert.isdisjoint(text) and shortcut(text)):
            return False
        self._note_plain(text, self.count + 1)
        return True

    def take_tokens(self, most: int) -> tuple[Sequence[Token], bool]:
        """Tokens whose text has all been returned or removed, and whether there are more."""
        assert self._pending is not None
        is_over = self.cause and not self.behind
        return self._pending.release(None if is_over else self._held, most), self._pending.behind

    def _read_on(self) -> None:
        token, self._token = self._token, None
        if token is None and length_hint(self._tokens):
            count = self.count
            text, token = self._read_plain(islice(self._tokens, _PLAIN_PER_TURN))
            self._texts.append(text)
            self._work += (self.count - count) * _WORK_PER_TURN // _PLAIN_PER_TURN
        if token is not None:
            self._work += _WORK_PER_TOKEN
            self._read(token)
        elif not length_hint(self._tokens):
            if self._step_end:
                self._end(self._step_end)
            self.behind = self._unscanned

    def _look_at_start(self, token: Token) -> None:
        """Most answers begin with plain text, and the parser then has nothing to do yet."""
        assert self._splitter
        if token.special or token.id in self._markers.specials:
            return
        if self._stops.initials.isdisjoint(token.text):
            self._splitter.parser.skip_if_plain(token.text)
            self._set_alert()

    def _read_whole(self, tokens: list[Token]) -> str:
        """Their text if `_read_plain` would take them all, or else "". It costs half as much."""
        alert, specials = self._alert, self._markers.specials
        if alert is None or self._pending is not None or self.count + len(tokens) > self._limit:
            return ""
        pieces = [
            one.text
            for one in tokens
            if not (one.special or one.logprob is None or one.id in specials or one.span != 1)
        ]
        text = "".join(pieces)
        if len(pieces) < len(tokens) or not all(pieces) or any(map(text.__contains__, alert)):
            return ""
        self._note_plain(text, self.count + len(tokens))
        return text

    def _read_plain(self, tokens: Iterator[Token]) -> tuple[str, Token | None]:
        """The text of the next tokens that nothing could cut or hold, and the token after them."""
        alert, specials, limit = self._alert, self._markers.specials, self._limit
        text, count, following = "", self.count, None
        for token in tokens:
            piece = token.text
            unusual = not piece or token.special or token.logprob is None or token.id in specials
            if unusual or count >= limit or alert is None or not alert.isdisjoint(piece):
                following = token
                break
            text += piece
            count += token.span
            if self._pending is not None:
                self._pending.tokens.append(token)
        if text:
            self._note_plain(text, count)
        return text, following

    def _note_plain(self, text: str, count: int) -> None:
        self.count, self._spoke, self._inside_character = count, True, False
        if self._pending is not None:
            self._pending.read(len(text))
        if self._said is not None:
            self._said.add(text)

    def _read(self, token: Token) -> None:
        if self.count >= self._limit:  # a backend may overshoot
            return self._end("length")
        if token.logprob is None:
            raise nan_output()
        self.count += token.span
        if self._pending is not None:
            self._pending.tokens.append(token)
        piece, specials = token.text, self._markers.specials
        if token.special or (token.id in specials and piece in ("", specials[token.id or 0])):
            self._special(token)
        elif piece or self._alert is None:
            self._scan(piece, token.span)
        self._inside_character = not (piece or token.special)
        return None

    def _close_text(self) -> None:
        if text := "".join(self._texts):
            self._parts.append(Text(text))
            self._spoke = True
        self._texts.clear()

    def _special(self, token: Token) -> None:
        if not token.text and token.id is not None:
            token.text = self._markers.specials.get(token.id, "")
        token.special = True
        if self._keeps_as_text(token.text):
            if self._splitter:
                self._splitter.parser.mentions.specials.add(token.text)
            return self._scan(token.text, token.span)
        token.shown, self.stripped = "", True
        if token.text in self._stops.sequences:
            self.stop = token.text
            self._end("stop")
        elif token.text in self._markers.ends:
            self._end("eos")
        return None

    def _keeps_as_text(self, special: str) -> bool:
        """A parser that has stopped looking for markers would pass them on as text."""
        verbatim = self._splitter and self._splitter.parser.idle_unless == frozenset()
        if verbatim and special in self._markers.parsed:
            return False
        return special in self._stops.kept_as_text

    def _end(self, cause: Cause) -> None:
        self.cause = cause
        if self._alert is None or self._parsed:
            self._scan("", 0)

    def _scan(self, text: str, span: int) -> None:
        """One token may stand for a whole answer, so its text is scanned a piece at a time."""
        self._text, self._scanned, self._span = text, 0, span
        self._scan_more()

    def _scan_more(self) -> None:
        splitter, matcher = self._splitter, self._stops.matcher
        text = ""
        if not (self.cause or (splitter and splitter.parser.behind)):
            text = self._text[self._scanned : self._scanned + _PIECE]
            self._scanned += len(text)
            self._work += len(text)
            if self._pending is not None:
                self._pending.read(len(text))
        self._held = 0
        for scanner in self._marker_scanners:
            text = self._through(scanner, text)
            text += scanner.flush() if self.cause else ""
            self._held += len(scanner.held)
        self._unscanned = False
        if splitter:
            goes_on = self._emit(splitter, self._parse(splitter, text))
            if goes_on and splitter.parser.behind:
                self._unscanned = True
                self._work += _PIECE
        else:
            self._add_content(text)
        if matcher:
            self._texts.append(matcher.flush() if self.cause and not self._unscanned else "")
            self._held += len(matcher.held)
        if not self.cause and self._scanned < len(self._text):
            self._unscanned = True
        self._set_alert()

    def _set_alert(self) -> None:
        initials, matcher = self._stops.initials, self._stops.matcher
        idle = self._splitter.parser.idle_unless if self._splitter else initials
        undecided = self._held or (matcher and matcher.released)
        self._alert = None if undecided or idle is None else idle | initials

    def _add_content(self, text: str) -> None:
        matcher = self._stops.matcher
        self._texts.append(self._through(matcher, text) if matcher else text)

    def _through(self, scanner: Scanner, text: str) -> str:
        """What earlier scanners hold comes after this text, which is how cuts find their tokens."""
        cuts: list[Cut] = []
        text = scanner.feed(text, cuts)
        if scanner.match in self._stops.sequences:
            self.cause, self.stop, self.trimmed = "stop", scanner.match, True
        elif cuts:
            self.cause, self.stripped = "eos" if scanner.match else self.cause, True
        if self._pending is not None:
            for after, length in cuts:
                self._pending.remove(after + self._held, length)
            if scanner.match:
                self._pending.remove(0, self._held)
        return text

    def _parse(self, splitter: Splitter, text: str) -> list[Piece]:
        parser = splitter.parser
        undecided, was_thinking = parser.held + len(text), parser.thinking
        pieces = parser.feed(text, _PIECE)
        if was_thinking or parser.thinking:
            self.thought_count += self._span
            self._span = 0
        if parser.problem:  # nothing that follows can mend it
            self.cause = self.cause or "eos"
        if self.cause:
            pieces += parser.finish(self.cause == "length", _PIECE)
            self.problem = parser.problem
        held = parser.held
        kept = sum(len(piece) for kind, piece in pieces if kind == "content")
        self._parsed += len(text) - kept
        self._held += held
        if self._pending is not None:
            behind = kept if pieces and pieces[-1].kind == "content" else 0
            self._pending.remove(self._held + behind, max(0, undecided - held - kept))
        return pieces

    def _emit(self, splitter: Splitter, pieces: list[Piece]) -> bool:
        """Returns False if a piece has ended the answer."""
        matcher = self._stops.matcher
        for kind, piece in pieces:
            if kind == "content":
                self._add_content(piece)
                if matcher and matcher.match:
                    self.problem = None  # it lay in text that the stop has cut off
                    return False
            elif part := splitter.part(kind, piece):
                if matcher:  # what it holds was written before this part
                    self._texts.append(matcher.release())
                self._close_text()
                if part.text or kind != "reasoning":
                    self._parts.append(part)
            else:
                self.cause, self.problem = "eos", None
                return False
        return True
