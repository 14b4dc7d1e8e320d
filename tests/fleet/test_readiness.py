"""When a gateway with several models first says that it is ready."""

import asyncio
import threading
from contextlib import contextmanager

import pytest

from tests.support.backends.llamacpp import LlamaCpp
from tests.support.backends.tgi import Tgi
from tests.support.gateway import run_gateway
from tests.support.served import OFFLINE, Served


class Held(LlamaCpp):
    """Leaves requests for the paths that `holds` accepts unanswered until it is released."""

    def __init__(self, holds):
        super().__init__()
        self._holds = holds
        self.reached, self.released = threading.Event(), threading.Event()

    async def handle(self, exchange):
        while self._holds(exchange) and not self.released.is_set():
            self.reached.set()
            await asyncio.sleep(0.01)
        await super().handle(exchange)


@contextmanager
def beside_a_quick_model(other, **settings):
    """Yields once the quick one answers."""
    with Tgi() as quick:
        models = {"quick": {"backends": quick.url}, "other": {"backends": other.url}}
        settings |= {"models": models}
        with run_gateway(settings=settings, env=OFFLINE, ready=False) as gateway:
            served = Served(gateway, quick, "quick")
            gateway.wait_for(lambda: served.complete().status == 200, "the quick model")
            yield gateway


@pytest.mark.parametrize(
    "holds",
    [lambda exchange: True, lambda exchange: exchange.method == "POST"],
    ids=["its first check", "learning its model"],
)
def test_it_waits_for_a_slower_backend(holds):
    with Held(holds) as slow, beside_a_quick_model(slow, health_timeout=60) as gateway:
        gateway.wait_for(slow.reached.is_set, "a request to the slow backend")
        reply = gateway.http.get("/readyz")
        assert reply.status_code == 503 and "still being loaded" in reply.text
        slow.released.set()
        gateway.wait_until_ready()
        assert Served(gateway, slow, "other").chat().text == "Hello world"


def test_a_backend_that_is_down_is_not_waited_for():
    with Tgi() as down:
        down.stop()
        with beside_a_quick_model(down, health_timeout=60) as gateway:
            gateway.wait_until_ready(deadline=20)


def test_a_silent_backend_is_waited_for_only_as_long_as_a_check_may_take():
    with Held(lambda _: True) as silent, beside_a_quick_model(silent, health_timeout=1) as gateway:
        gateway.wait_until_ready(deadline=20)
        assert Served(gateway, silent, "other").chat().failure == (503, "backend_unavailable")
