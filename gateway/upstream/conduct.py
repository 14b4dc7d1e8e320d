"""What one request has done to replicas, over all its choices, its attempts and its fallback."""

import hashlib
import math
from time import monotonic

import msgspec
from msgspec import Struct, field

from gateway.core.errors import GatewayError
from gateway.core.request import Json
from gateway.upstream.breaker import Breaker
from gateway.upstream.replica import Replica

MEMORY_SECONDS = 60
_NOT_FOR_THE_ENGINE = ("stream", "stream_options", "user", "metadata")


class Visit(Struct, eq=False):
    """One call on one replica. Times are `monotonic`."""

    replica: Replica
    sent: float
    ended: float = math.inf
    written: int = 0  # tokens
    cached_tokens: int | None = None  # of its prompt, if the engine has said
    hung: bool = False  # it timed out, where others break
    death: float | None = None  # when its replica died, if it was present
    cleared: bool = False  # it is over, and the replica is not suspected of dying from it


class Record(Struct, eq=False, weakref=True):
    """What a request shares with its exact repeats."""

    deaths: tuple[Visit, ...] = ()  # one for each death that it was present at
    settled_at: float = 0  # when the last of them will have been judged
    barred_until: float = 0
    trusted: bool = False  # a replica has survived it
    doubts: int = 0  # calls that have failed or wait for a trial; the others wait for them
    running: dict[Visit, None] = field(default_factory=dict)  # the oldest first

    def refuse_if_barred(self) -> None:
        if self.barred_until and (left := self.barred_until - monotonic()) > 0:
            # Not a `BackendFault`, which a fallback would get.
            raise GatewayError(
                "backend_unavailable",
                "Two backend replicas died while running this request, so it is not tried again "
                "for a minute. Change the prompt or its parameters, or see the backends' logs.",
                retry_after=math.ceil(left),
            )

    def forget_old_deaths(self) -> None:
        self.deaths = tuple(one for one in self.deaths if monotonic() < one.ended + MEMORY_SECONDS)


class Conduct(Struct, eq=False):
    key: str = ""  # its name
    body: Json | None = None
    unanswered: int = 1  # choices
    record: Record = field(default_factory=Record)
    home: Replica | None = None  # where its latest call went
    running: int = 0  # calls
    # Each replica that it failed on, with the breaker that counts the failure, if one does.
    failed_on: dict[Replica, Breaker | None] | None = None
    _fingerprint: bytes = b""

    def fingerprint(self) -> bytes:
        """The same for its exact repeats by the same key."""
        if not self._fingerprint:
            body = {k: v for k, v in (self.body or {}).items() if k not in _NOT_FOR_THE_ENGINE}
            encoded = msgspec.json.encode([self.key, body], order="sorted")
            self._fingerprint = hashlib.sha256(encoded).digest()
        return self._fingerprint

    def blame(self, replica: Replica) -> None:
        """A failure counts once, and for its key alone. If a second replica fails too, neither."""
        failed_on = self.failed_on = self.failed_on or {}
        if replica in failed_on:
            return
        if failed_on:
            for other, breaker in failed_on.items():
                if breaker is not None and other.died_at is None:
                    breaker.excuse()
            self.failed_on = dict.fromkeys([*failed_on, replica])
            return
        breaker = replica.breaker
        if self.key:
            breaker = replica.key_breakers.setdefault(self.key, Breaker())
        breaker.failed()
        failed_on[replica] = breaker

    def confirm_blame(self, replica: Replica) -> None:
        """Another replica has answered the call that failed here, so the failure counts for all."""
        if self.failed_on and self.failed_on.get(replica, replica.breaker) is not replica.breaker:
            self.failed_on[replica] = replica.breaker
            replica.breaker.failed()

    def note_answer(self) -> None:
        record = self.record
        record.trusted = True
        self.unanswered -= 1
        if self.unanswered <= 0:
            record.deaths = ()
