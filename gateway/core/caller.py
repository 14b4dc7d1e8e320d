"""What a request's key and headers decide, apart from its body."""

from typing import Literal

from msgspec import Struct

from gateway.core.trace import Trace

CacheMode = Literal["use", "refresh", "bypass"]


class Caller(Struct):
    name: str = ""  # of the key; it scopes cache entries
    priority: int = 0  # of the key
    metered: bool = False  # the key has a limit on tokens, so they are counted as they come
    cache: CacheMode = "use"
    forwarded_headers: bytes = b""  # whole header lines, for the backend
    large_body: bool = False  # so work on the request leaves the event loop
    may_fall_back: bool = True
    span: object = None  # the request's OpenTelemetry span, when tracing is on
    trace: Trace | None = None  # filled in when the request is to be explained
