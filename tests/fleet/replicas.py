"""Scripted backends that can also freeze or write without end, and models made of several."""

import asyncio
import threading
from contextlib import ExitStack, contextmanager

from tests.support.backends.llamacpp import LlamaCpp
from tests.support.backends.script import Gate
from tests.support.backends.tgi import Tgi
from tests.support.gateway import run_gateway
from tests.support.served import OFFLINE, Served
from tests.support.waiting import DEADLINE

ENGINES = {"tgi": Tgi, "llamacpp": LlamaCpp}


class Replicated(Served):
    """One model of a running gateway, with the replicas behind it."""

    def __init__(self, gateway, replicas, name):
        super().__init__(gateway, replicas[0], name)
        self.replicas = replicas

    @property
    def calls(self):
        return [call for replica in self.replicas for call in replica.calls]

    def play(self, *steps):
        self.play_by(lambda call: steps)

    def play_by(self, choose):
        for replica in self.replicas:
            replica.play_by(choose)

    def play_each(self, *scripts):
        """One script per call, whichever replica gets it. The last one repeats."""
        waiting = list(scripts)
        self.play_by(lambda call: waiting.pop(0) if len(waiting) > 1 else waiting[0])

    def hold(self, *before):
        """Every call writes `before`, waits at the gate, then writes "done"."""
        gate = Gate()
        self.play(*before, gate, "done")
        return gate

    def forget(self):
        for replica in self.replicas:
            replica.reset()

    def warm(self):
        """Chats until every replica has answered, and forgets those calls."""
        self.forget()
        texts = iter(range(10**6))

        def all_answered():
            self.chat(str(next(texts)))
            return all(replica.calls for replica in self.replicas)

        self.gateway.wait_for(all_answered, "an answer from every replica")
        self.forget()

    def home_of(self, text="Hi", **fields):
        """The replica that answers this chat."""
        self.forget()
        assert self.chat(text, **fields).status == 200
        (home,) = [replica for replica in self.replicas if replica.calls]
        self.forget()
        return home

    def metric(self, name, **labels):
        return self.gateway.metric(f"gateway_{name}", model=self.name, **labels)

    def wait_for_healthy(self, count=None):
        count = len(self.replicas) if count is None else count
        self.gateway.wait_for(
            lambda: self.metric("replicas", state="healthy") == count, f"{count} healthy replicas"
        )
        return self

    def wait_for_calls(self, count):
        self.gateway.wait_for(lambda: len(self.calls) == count, f"{count} backend calls")


@contextmanager
def serve_models(models, *args, **settings):
    """`models` maps each name to its replicas and its settings. Gives a `Replicated` for each."""
    listed = [
        {"name": name, "backends": [one.url for one in replicas], **own}
        for name, (replicas, own) in models.items()
    ]
    settings = {"cache": "off", "health_interval": 0.3, "models": listed} | settings
    with ExitStack() as stack:
        for replicas, _ in models.values():
            for replica in replicas:
                stack.enter_context(replica)
        gateway = stack.enter_context(run_gateway(*args, settings=settings, env=OFFLINE))
        served = {name: Replicated(gateway, one, name) for name, (one, _) in models.items()}
        for model in served.values():
            gateway.wait_for(lambda m=model: m.metric("replicas", state="healthy"), model.name)
        yield served
        assert "Traceback" not in gateway.stderr and "failed with" not in gateway.stderr


def several(count, engine=Tgi, **settings):
    return [engine() for _ in range(count)], settings


@contextmanager
def frozen(backend):
    """Like SIGSTOP: the kernel still accepts connections, and nothing is read or written."""
    stopped, thawed = threading.Event(), threading.Event()

    def block():
        stopped.set()
        thawed.wait()

    backend._loop.call_soon_threadsafe(block)
    assert stopped.wait(DEADLINE)
    try:
        yield
    finally:
        thawed.set()


class Flood(Tgi):
    """Streams large tokens as fast as its reader takes them, and no faster."""

    PIECE = "la " * 1000

    def __init__(self):
        super().__init__("2.4.1", context=10**6)  # which takes a long answer in one call

    def reset(self):
        super().reset()
        self.written = 0
        self.blocked_turns = 0  # in a row
        self.gate = None  # holds it after the first token

    async def generate(self, call, tokens, exchange):
        if not call.stream:
            return await super().generate(call, tokens, exchange)
        token = {"id": 300, "text": self.PIECE, "logprob": -0.5, "special": False}
        for count in range(1, call.max_tokens + 1):
            last = count == call.max_tokens
            details = {"finish_reason": "length"} if last else None
            await exchange.send_event({"token": token, "details": details}, last=last)
            self.written += 1
            if self.gate:
                await tokens._wait_at(self.gate)
            while exchange._transport.get_write_buffer_size():
                self.blocked_turns += 1
                await asyncio.sleep(0.005)
            self.blocked_turns = 0
        return None

    @property
    def held_up(self):
        return self.blocked_turns > 60
