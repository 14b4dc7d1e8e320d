"""What a health check means for a replica's breaker."""

from gateway.config.settings import ModelOptions
from gateway.upstream import breaker
from gateway.upstream.replica import Replica
from tests.support.backends.tgi import Tgi


async def test_only_coming_back_from_an_outage_closes_the_breaker(monkeypatch):
    monkeypatch.setattr(breaker, "OPEN_SECONDS", 3600)
    with Tgi() as backend:
        replica = Replica(backend.url, ModelOptions())
        assert await replica.check() is None
        replica.breaker.trip()
        assert await replica.check() is None
        assert not replica.available
        backend.stop()
        assert await replica.check() is not None
        backend.start()
        assert await replica.check() is None
        assert replica.available
