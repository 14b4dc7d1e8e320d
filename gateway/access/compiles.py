"""A key's limit on new grammars, for an engine that serves nobody while it compiles one."""

import math
from time import monotonic

from gateway.core.errors import GatewayError

KEPT_BY_TGI = 32  # compiled grammars
# A key does not pay again for its latest few, even if other keys have pushed them out of those.
_KEPT_FOR_A_KEY = KEPT_BY_TGI // 2
_LEAST_SECONDS = 0.1
_MIDWAY_MINUTES = 3  # an answer that is under way may run up so many minutes' worth


class Latest:
    """The digests that were seen last."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._digests: dict[bytes, None] = {}

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._digests

    def add(self, digest: bytes) -> None:
        self._digests.pop(digest, None)
        self._digests[digest] = None
        if len(self._digests) > self._most:
            del self._digests[next(iter(self._digests))]


class Compiles:
    """Its seconds drain at the limit's rate. A new grammar may be sent while any are left."""

    def __init__(self, compiled: dict[str, Latest]) -> None:
        """`compiled` has what each model has been sent, by any key."""
        self.per_minute = 1
        self._compiled = compiled
        self._grammars, self._formats = Latest(_KEPT_FOR_A_KEY), Latest(2 * KEPT_BY_TGI)
        self._drained_at = 0.0

    def check(self, format: bytes) -> None:
        if format not in self._formats:
            self._refuse_past(1)

    def charge(self, model: str, format: bytes | None, grammar: bytes, seconds: float) -> None:
        if model not in self._compiled:
            self._compiled[model] = Latest(KEPT_BY_TGI)
        if not (grammar in self._grammars or grammar in self._compiled[model]):
            self._refuse_past(1 if format else _MIDWAY_MINUTES)
            minutes = max(seconds, _LEAST_SECONDS) / self.per_minute
            self._drained_at = max(self._drained_at, monotonic()) + 60 * minutes
        self._grammars.add(grammar)
        self._compiled[model].add(grammar)
        if format:
            self._formats.add(format)

    def _refuse_past(self, minutes: int) -> None:
        if (backlog := self._drained_at - monotonic()) > 60 * minutes:
            wait = math.ceil(backlog - 60)
            raise GatewayError(
                "rate_limit_exceeded",
                f"This key's new formats may take the backend {self.per_minute} seconds per minute "
                "to compile. Reuse a format, raise the key's compile_seconds_per_minute, or try "
                f"again in {wait} seconds.",
                retry_after=wait,
            )
