"""What a request's key and headers decide, apart from its body."""

from typing import Literal, Protocol

from msgspec import Struct, field

from gateway.core.calls import Calls
from gateway.core.memo import NO_MEMO, Memo
from gateway.core.trace import Trace

CacheMode = Literal["use", "refresh", "bypass"]


class Budget(Protocol):
    """A request's share of the memory."""

    def add(self, size: int) -> None:
        """Raises if so many more bytes do not fit."""

    def remove(self, size: int) -> None: ...


class CompileLimit(Protocol):
    """A key's share of a backend's time to compile. Formats and grammars are given as digests."""

    def check(self, format: bytes) -> None:
        """Raises if the format is new, and nothing is left. It may be called in a thread."""

    def charge(self, model: str, format: bytes | None, grammar: bytes, seconds: float) -> None:
        """Raises if the grammar may not be sent. The one for an answer's rest has no format."""


class Caller(Struct):
    name: str = ""  # of the key; it scopes cache entries
    priority: int = 0  # of the key
    metered: bool = False  # its tokens are counted as they come, since the end may be too late
    compiles: CompileLimit | None = None
    cache: CacheMode = "use"
    forwarded_headers: bytes = b""  # whole header lines, for the backend
    large_body: bool = False  # so work on the request leaves the event loop
    may_fall_back: bool = True
    span: object = None  # the request's OpenTelemetry span, when tracing is on
    trace: Trace | None = None  # filled in when the request is to be explained
    calls: Calls = field(default_factory=Calls)  # the report's, for the generator to add to
    conduct: object = None  # what the request has done to replicas, also for its fallback to know
    memo: Memo = NO_MEMO  # work that the conversation's earlier turns have left
    budget: Budget | None = None  # for what a generator holds, such as an image's pixels
