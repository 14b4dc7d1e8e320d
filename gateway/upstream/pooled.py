"""What every generator with replicas has in common, for those who look at its health."""

from typing import Protocol, runtime_checkable

from gateway.upstream.pool import Pool


@runtime_checkable
class Pooled(Protocol):
    pool: Pool
