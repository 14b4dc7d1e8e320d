"""A model's places: the backend calls that its replicas can run at once."""

import asyncio
import sys
from collections.abc import Callable
from typing import Protocol

from gateway.access.fair import FairQueue

_LOOK_SECONDS = 0.25
_STALLS_ALLOWED = 8  # looks, so two seconds


class Tenant(Protocol):
    """An answer that holds a place."""

    unread: bool  # it has a delta ready, which its client has not taken
    stalls: int

    def evict(self) -> None: ...


class Places(FairQueue):
    """While calls wait, it keeps looking for places that no finishing call would free."""

    def __init__(self) -> None:
        super().__init__(0)
        self.tenants: set[Tenant] = set()
        self._count: Callable[[], int | None] = lambda: self.size
        self._timer: asyncio.TimerHandle | None = None

    def keep_looking(self, count: Callable[[], int | None]) -> None:
        """`count` tells how many places there are now, as replicas come and go."""
        self._count = count
        if self._timer is not None:
            # Unless it is overdue: an embedded gateway's last event loop may have ended.
            if self._timer.when() > asyncio.get_running_loop().time() - 1:
                return
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look)

    def _look(self) -> None:
        self._timer = None
        self.resize(self._count() or sys.maxsize)
        if not self.waiting:
            return
        wanted = self.waiting
        for tenant in list(self.tenants):
            tenant.stalls = tenant.stalls + 1 if tenant.unread else max(0, tenant.stalls - 1)
            if wanted and tenant.stalls >= _STALLS_ALLOWED:
                wanted -= 1
                self.tenants.remove(tenant)
                tenant.evict()
        self.keep_looking(self._count)
