"""What all scripted engines share: the script, the record of calls, gates and faults."""

import asyncio
import codecs
import json
import math
from contextlib import suppress

from tests.support.backends.script import EOS, Call, Fault, Framing, Gate, Pause, Raw, Token
from tests.support.backends.server import Server
from tests.support.model import tiny_model

DEFAULT_SCRIPT = ("Hello", " world")


class Refusal(Exception):
    """An error in the engine's own shape. A `str` body is plain text."""

    def __init__(self, status, body):
        super().__init__(status, body)
        self.status = status
        self.body = body


class _Ended(Exception):
    """A fault has already ended the reply."""


def finite(logprob):
    """Engines write NaN and infinities as null."""
    return logprob if math.isfinite(logprob) else None


def utf8_decoder():
    return codecs.getincrementaldecoder("utf-8")(errors="replace")


class Backend(Server):
    """An engine gives `routes`, `generation_paths`, `faults`, `understand` and `generate`.

    The attributes below tell the contract tests what to expect of it.
    """

    dialect: str
    generation_paths: tuple
    open_paths: tuple  # served without the bearer token
    faults: dict  # the `Refusal` for ERROR, OVERLOADED and INVALID
    honours: frozenset  # optional request fields that it applies as OpenAI means them
    max_top_logprobs = 20
    merges_partial_characters = False
    takes_stops = True
    takes_regex = True
    scores_prompts = False  # with alternatives
    least_room = 1  # tokens of the context that a prompt must leave free
    marks_specials = True  # its tokens come with ids or flags
    scores_end_token = True
    writes_infinity = True  # a logprob of minus infinity does not fail the call

    def __init__(self, model=None, context=4096, token=None):
        super().__init__()
        self.model = model or tiny_model()
        self.context = context
        self.token = token
        self.reset()

    def reset(self):
        self.calls = []
        self.paths = []  # of every request, not only generations
        self.framing = Framing()
        self.play(*DEFAULT_SCRIPT)

    def play(self, *steps):
        """Every call follows these steps."""
        self.play_by(lambda call: steps)

    def play_each(self, *scripts):
        """One script per call, in order. The last one repeats."""
        waiting = list(scripts)
        self.play_by(lambda call: waiting.pop(0) if len(waiting) > 1 else waiting[0])

    def play_by(self, choose):
        """`choose(call)` gives each call's script."""
        self._choose = choose

    @property
    def call(self):
        assert len(self.calls) == 1, f"expected one backend call, not {len(self.calls)}"
        return self.calls[0]

    def routes(self):
        """Maps "METHOD /path" to a function from the JSON body to the JSON reply."""
        raise NotImplementedError

    def understand(self, call):
        """Fills `call` in from its body, or raises the `Refusal` that the real engine would."""
        raise NotImplementedError

    async def generate(self, call, tokens, exchange):
        """Answers with `tokens`, an async iterator that ends with an end token."""
        raise NotImplementedError

    async def refuse(self, refusal, exchange, call=None):
        if exchange.streaming:
            await exchange.send_event(refusal.body, last=True)
        elif isinstance(refusal.body, str):
            await exchange.send(refusal.status, refusal.body, {"content-type": "text/plain"})
        else:
            await exchange.send_json(refusal.status, refusal.body)

    def parse(self, exchange):
        try:
            return json.loads(exchange.body) if exchange.method == "POST" else None
        except ValueError:
            raise Refusal(400, "Failed to parse the request body as JSON") from None

    async def handle(self, exchange):
        self.paths.append(exchange.path)
        guarded = self.token and exchange.path not in self.open_paths
        try:
            if guarded and exchange.headers.get("authorization") != f"Bearer {self.token}":
                raise Refusal(401, "")
            if exchange.method == "POST" and exchange.path in self.generation_paths:
                await self._run_call(
                    Call(exchange.path, exchange.headers, self.parse(exchange)), exchange
                )
            elif route := self.routes().get(f"{exchange.method} {exchange.path}"):
                await exchange.send_json(200, route(self.parse(exchange)))
            else:
                raise Refusal(404, "")
        except Refusal as refusal:
            await self.refuse(refusal, exchange)

    def tokens_for(self, call, exchange):
        """The script again, for an engine that resubmits a call to itself."""
        return _Tokens(self, list(self._choose(call)), call, exchange)

    async def _run_call(self, call, exchange):
        exchange.framing = self.framing
        try:
            try:
                self.understand(call)
            finally:
                self.calls.append(call)
            steps = list(self._choose(call))
            if steps and isinstance(steps[0], Raw):
                await exchange.send(steps[0].status, steps[0].body, steps[0].headers)
            else:
                with suppress(_Ended):
                    await self.generate(call, _Tokens(self, steps, call, exchange), exchange)
        except Refusal as refusal:
            call.refusal = str(refusal.body)
            await self.refuse(refusal, exchange, call)
        except asyncio.CancelledError:
            if not exchange.finished:
                call.hung_up.set()
            raise


class _Tokens:
    """Gives a script's tokens, and acts out the steps between them."""

    def __init__(self, backend, steps, call, exchange):
        self._backend = backend
        self._steps = iter([*steps, EOS])
        self._call = call
        self._exchange = exchange

    def __aiter__(self):
        return self

    async def __anext__(self):
        for step in self._steps:
            match step:
                case str() | bytes():
                    return Token(step)
                case Token():
                    return step
                case Pause():
                    await asyncio.sleep(step.seconds)
                case Gate():
                    await self._wait_at(step)
                case _:
                    await self._fail(step)
        raise StopAsyncIteration

    async def _wait_at(self, gate):
        gate.reached.set()
        while not gate.opened.is_set():
            if gate.pings and self._call.stream:
                await self._exchange.send_chunk(":\n\n")
            await asyncio.sleep(0.01)

    async def _fail(self, fault):
        if fault is Fault.RESET:
            self._exchange.reset()
        elif fault not in (Fault.CLOSE, Fault.GARBAGE):
            template = self._backend.faults[fault]
            raise Refusal(template.status, template.body)
        elif self._call.stream:
            await self._exchange.send_chunk(
                "data: <html>\n\n" * (fault is Fault.GARBAGE), last=True
            )
        else:
            await self._exchange.send(200, "<html>" if fault is Fault.GARBAGE else "{}")
        raise _Ended
