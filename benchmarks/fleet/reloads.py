"""The settings change again and again under streamed load, and some of the files are broken."""

import asyncio
import itertools
import signal
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from time import monotonic

import orjson
import psutil
import yaml

from benchmarks.answers import expect, read_answer
from benchmarks.client import Client, Failure, Reply
from benchmarks.fleet.findings import Findings
from benchmarks.fleet.script import Case
from benchmarks.lab import PATIENCE, Lab, Process, free_port

SETTINGS = {"workers": 2, "cache": "off"}

_CALLERS = 16
_OVERLAP = 3  # versions that a secret and an extra model last for
_ENOUGH_TRIES = 12  # new connections, to meet both workers
_GROWTH_MIB = 8
_SECONDS_TO_REVOKE = 3

# Each turns the text in force into a broken one. They are written in place, as a crash would.
_BREAKAGES: list[Callable[[str], str]] = [
    lambda text: text[: text.index("- name: app")],  # at a line's end, and still valid
    lambda text: "",
    lambda text: text[: text.index("app-") + 2],  # inside a secret
    lambda text: text[: text.index("keys:")],  # which would open the gateway
    lambda text: text[: text.index("- name: v2")],
    lambda text: text.replace("backends:", "backends: [", 1),
    lambda text: text.replace("split:", "splt:"),
    lambda text: text.replace("name: v2", "name: v3"),
    lambda text: text.replace("- name: v1\n", "- name: v1\n  tokenizer: /absent/folder\n"),
    lambda text: "\0" * len(text),
]


class Run:
    def __init__(self, lab: Lab, backend: str) -> None:
        self._backend = backend
        self.version = _OVERLAP  # the newest that is known to be in force
        self._file = lab.write("reloaded.yaml", self._text(self.version).encode())
        port = free_port()
        command = [sys.executable, "-m", "gateway", "serve", "--config", self._file, "--port", port]
        self.gateway = lab.start("gateway", port, command)
        self.sides: Counter[bytes] = Counter()
        self.answered = self.past_the_limit = 0
        self.failures: list[str] = []
        self.revocations: list[float] = []
        self.loading = True
        self._numbers = itertools.count()

    def _text(self, version: int) -> str:
        recent = range(version - _OVERLAP + 1, version + 1)
        served = ("v1", "v2", *(_extra(one) for one in recent))
        share = 5 + version * 13 % 90
        models = [
            {"name": "chat", "split": {"v1": 100 - share, "v2": share}},
            *({"name": name, "backends": [self._backend]} for name in served),
        ]
        keys = [
            {"name": "admin", "key": "admin", "admin": True},
            {"name": "app", "key": [f"app-{one}" for one in recent]},
            # One answer uses up more than the run could give back.
            {"name": "limited", "key": f"limited-{version}", "tokens_per_minute": 1},
        ]
        return yaml.safe_dump({**SETTINGS, "models": models, "keys": keys}, sort_keys=False)

    async def call(self) -> None:
        """One caller, who takes up each new secret and model."""
        while self.loading:
            version = self.version
            with Client(self.gateway.port, f"app-{version}") as client:
                while self.loading and version == self.version:
                    await self._ask(client, version)

    async def _ask(self, client: Client, version: int) -> None:
        number = next(self._numbers)
        model = "chat" if number % 4 else _extra(version)
        asked = Case(number, gap_ms=10, model=model, stream=True).question()
        try:
            async with asyncio.timeout(PATIENCE):
                reply = await client.send(asked.path, asked.body)
            expect(reply, asked.expected)
        except Failure as failure:
            self.failures.append(str(failure))
        else:
            self.answered += 1
            self.sides[reply.headers.get(b"x-gateway-side", b"")] += 1

    async def _once(self, key: str, path: str, body: bytes | None = None) -> Reply:
        with Client(self.gateway.port, key) as client:
            return await client.send(path, body)

    async def try_the_limited_key(self, times: int) -> None:
        for _ in range(times):
            asked = Case(next(self._numbers), model="v1").question()
            reply = await self._once(f"limited-{self.version}", asked.path, asked.body)
            if reply.status == 200:
                self.past_the_limit += 1
            elif read_answer(reply).error != "rate_limit_exceeded":
                self.failures.append(f"the limited key got {read_answer(reply)}")

    async def change(self) -> None:
        """By turns in place, by a swap, and by a swap with a signal."""
        version = self.version + 1
        before, way = self._logged("Reloaded the settings"), version % 3
        _write(self._file, self._text(version), in_place=way == 0)
        written = monotonic()
        if way == 2:
            self.gateway.signal(signal.SIGHUP)
        self.revocations.append(await self._refused(f"app-{version - _OVERLAP}") - written)
        await self._until_logged("Reloaded the settings", before)
        self.version = version
        if (await self._once("admin", f"/v1/models/{_extra(version - _OVERLAP)}")).status != 404:
            self.failures.append("a removed model is still there")

    async def break_(self, breakage: Callable[[str], str]) -> None:
        before = self._logged("were not reloaded")
        _write(self._file, breakage(self._text(self.version)), in_place=True)
        await self._until_logged("were not reloaded", before)

    async def _refused(self, key: str) -> float:
        """When the key was first refused, never to be taken again."""
        refusals: list[float] = []

        async def refused_enough() -> bool:
            if (await self._once(key, "/v1/models")).status == 401:
                refusals.append(monotonic())
            else:
                refusals.clear()
            return len(refusals) >= _ENOUGH_TRIES

        await self.gateway.until(refused_enough, "a removed key to be refused")
        return refusals[0]

    def _logged(self, words: str) -> int:
        return self.gateway.log.read_bytes().count(words.encode())

    async def _until_logged(self, words: str, before: int) -> None:
        async def logged() -> bool:
            await asyncio.sleep(0.05)
            return self._logged(words) > before

        await self.gateway.until(logged, repr(words))

    async def until_both_listen(self) -> None:
        async def both() -> bool:
            await asyncio.sleep(0.1)
            listening = [one for one in _sockets(self.gateway) if one == psutil.CONN_LISTEN]
            status = orjson.loads((await self._once("admin", "/status")).body)
            ready = status["workers"]["answering"] == 2 and all(
                m["ready"] for m in status["models"]
            )
            return len(listening) == 2 and ready

        await self.gateway.until(both, "both workers")


def _extra(version: int) -> str:
    """The names come round again, since the metrics of each are kept for good."""
    return f"extra-{version % 10}"


def _write(path: Path, text: str, in_place: bool) -> None:
    written = path if in_place else path.with_suffix(".new")
    written.write_text(text)
    written.replace(path)


def _sockets(gateway: Process) -> list[str]:
    """The state of each that any of its processes has."""
    root = psutil.Process(gateway.pid)
    return [one.status for each in (root, *root.children()) for one in each.net_connections("all")]


async def _sockets_at_rest(gateway: Process, expected: int) -> int:
    """The least of several counts, since health checks come and go, and idle ones expire."""
    counts, give_up = [], monotonic() + 60
    while len(counts) < 10 or (min(counts) > expected and monotonic() < give_up):
        counts.append(len(_sockets(gateway)))
        await asyncio.sleep(0.1)
    return min(counts)


async def reloads(lab: Lab, quick: bool) -> Findings:
    """Reloads under streamed load"""
    found = Findings(dict(SETTINGS))
    total, breakages = (8, _BREAKAGES[:2]) if quick else (100, _BREAKAGES)
    replica = await lab.module("fleet.replica").serving("/health")
    run = Run(lab, replica.url)
    gateway = run.gateway
    await run.until_both_listen()
    sockets = await _sockets_at_rest(gateway, sys.maxsize)
    # Without Redis each worker counts for itself, so each allows one answer.
    await run.try_the_limited_key(2 * _ENOUGH_TRIES)
    found.at_most("Answers that the limited key got before", run.past_the_limit, 2)
    run.past_the_limit = 0
    callers = [asyncio.create_task(run.call()) for _ in range(_CALLERS)]
    apart, warm = total // len(breakages), 0.0
    for step in range(1, total + 1):
        rounds, place = divmod(step, apart)
        await (run.break_(breakages[rounds]) if place == apart - 1 else run.change())
        await run.try_the_limited_key(2)
        if step == total // 4:
            warm = gateway.memory()
    growth = gateway.memory() - warm
    run.loading = False
    await asyncio.gather(*callers)

    for result, count in (("applied", total - len(breakages)), ("rejected", len(breakages))):
        counted = await gateway.metric("gateway_reloads_total", result=result)
        found.at_least(f"Reloads {result}", counted, count)
        found.at_most(f"Reloads {result}", counted, count)
    found.at_least("Streams, all correct", run.answered, 10 * total)
    found.at_least("Those on the split's lesser side", min(run.sides[b"v1"], run.sides[b"v2"]))
    found.at_most("Requests that failed", len(run.failures), 0)
    found.problems += run.failures[:3]
    found.at_most("Answers that the limited key got after", run.past_the_limit, 0)
    most = PATIENCE if quick else _SECONDS_TO_REVOKE
    found.at_most("Longest until a removed key was refused, s", max(run.revocations), most)
    found.figures[f"Memory of all processes after {total // 4} reloads, MiB"] = warm
    found.at_most("Growth from then until the end, MiB", growth, _GROWTH_MIB)
    found.at_most("Sockets left open", await _sockets_at_rest(gateway, sockets) - sockets, 0)
    return found
