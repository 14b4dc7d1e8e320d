"""What a scripted backend is told to do, in words that fit every engine.

A script is a list of steps. A `str` or `bytes` is one ordinary token. When the steps run out, the
model writes its end token. The engine applies the request's token limit and stops by itself.
"""

import threading
from dataclasses import dataclass, field
from enum import Enum, auto

from tests.support.model import END_OF_TURN, SPECIAL_TOKENS, TOKEN_IDS
from tests.support.waiting import DEADLINE

NAN = float("nan")


@dataclass(frozen=True)
class Token:
    piece: str | bytes
    logprob: float = -0.5
    special: bool = False
    ends: bool = False  # whether the backend knows it as an end token
    top: tuple["Token", ...] = ()  # by default, itself and then letters
    forced_id: int | None = None

    @property
    def utf8(self):
        return self.piece.encode() if isinstance(self.piece, str) else self.piece

    @property
    def id(self):
        """Text that is not in the small vocabulary borrows the id of its last byte."""
        if self.forced_id is not None:
            return self.forced_id
        if self.piece in SPECIAL_TOKENS and not self.special:
            return TOKEN_IDS[self.utf8[-1:]]
        return TOKEN_IDS.get(self.utf8, TOKEN_IDS[self.utf8[-1:] or b"?"])

    def alternatives(self, count):
        letters = (Token(chr(ord("A") + n), self.logprob - n - 1) for n in range(count))
        return list(self.top or (self, *letters))[:count]


def special(text, **fields):
    return Token(text, special=True, **fields)


EOS = special(END_OF_TURN, ends=True)


class Fault(Enum):
    RESET = auto()  # the connection is reset
    CLOSE = auto()  # the reply ends tidily, without its final record
    GARBAGE = auto()  # the reply goes on with something that is not JSON
    ERROR = auto()  # the engine reports a failed generation
    OVERLOADED = auto()  # the engine reports that it is too busy
    INVALID = auto()  # the engine refuses the request as the caller's mistake


class Gate:
    """Holds generation until it is opened. With `pings`, a stream gets comments meanwhile."""

    def __init__(self, pings=False):
        self.pings = pings
        self.reached = threading.Event()
        self.opened = threading.Event()

    def open(self):
        self.opened.set()

    def wait_until_reached(self):
        assert self.reached.wait(DEADLINE), "no backend call reached the gate"


@dataclass(frozen=True)
class Pause:
    seconds: float


@dataclass(frozen=True)
class Raw:
    """A whole HTTP reply, as a script's only step."""

    status: int
    body: str = ""
    headers: dict = field(default_factory=lambda: {"content-type": "application/json"})


@dataclass(frozen=True)
class Framing:
    """How replies are put on the wire. None of it may change an answer."""

    write_size: int | None = None  # bytes per write
    events_per_write: int = 1
    newline: str = "\n"
    space: bool | None = None  # after `data:`; None is the engine's habit
    comments: bool = False
    padding: int = 0  # bytes of an unknown field in every record


@dataclass
class Call:
    """One generation request: as it came, and as the engine understood it."""

    path: str
    headers: dict
    body: dict
    stream: bool = False
    prompt: str = ""
    prompt_ids: list = field(default_factory=list)  # what the model sees
    max_tokens: int | None = None
    greedy: bool = False
    seed: int | None = None  # None when the engine would draw one
    sampling: dict = field(default_factory=dict)  # in force, under the gateway's field names
    stops: list = field(default_factory=list)
    grammar: object = None  # None when nothing constrains the output
    refusal: str | None = None
    ended_at_stop: bool = False  # set by engines that match a stop inside a token
    hung_up: threading.Event = field(default_factory=threading.Event)

    def wait_for_hang_up(self):
        assert self.hung_up.wait(DEADLINE), "the backend call was not cancelled"
