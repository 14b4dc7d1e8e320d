"""Runs the abuser and the bystander against one capped gateway, and judges what they saw."""

import asyncio
import multiprocessing
import os
import resource
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager

from benchmarks import vector_backend
from benchmarks.client import KEY
from benchmarks.fleet.abuse import abuser
from benchmarks.fleet.abuse.bystander import bystander, percentile
from benchmarks.fleet.abuse.inputs import ABUSES, IMPATIENT, REAL_INPUTS, TOGETHER
from benchmarks.fleet.abuse.other_routes import HOSTED, OTHER_ROUTES
from benchmarks.fleet.abuse.sending import ABUSER, LIMITED
from benchmarks.fleet.findings import Findings
from benchmarks.lab import MIB, Lab, Process
from benchmarks.tgi import MODEL
from gateway.core.request import Json

CAP_MIB = 1024
ALL_AT_ONCE = "All at once"
_REPLICAS = 4
_SINGLY_SECONDS, _TOGETHER_SECONDS = 3, 60
_GAP_MS, _PROBE_MS, _REFUSAL_MS = 100, 250, 1000


async def abuse(lab: Lab, quick: bool) -> Findings:
    """One key's abuse, beside another key's chats"""
    found = Findings({"RLIMIT_DATA": f"{CAP_MIB} MiB", "replica_concurrency": 128 // _REPLICAS})
    spawn = multiprocessing.get_context("spawn")
    with _unread_pipe(lab) as pipe, ProcessPoolExecutor(1, spawn, abuser.step_back) as process:
        gateway = await _start(lab, pipe)
        for name, play in REAL_INPUTS.items():
            (reply,) = await play(gateway.port)
            found.figures[f"{name}, ms"] = 1000 * reply.seconds
            if reply.status != 200:
                found.problems.append(f"{name}: HTTP {reply.status}, {bytes(reply.body[:300])!r}")
        for name in [] if quick else ABUSES:
            await _round(name, [name], _SINGLY_SECONDS, gateway, process, found, timed=True)
        seconds = _SINGLY_SECONDS if quick else _TOGETHER_SECONDS
        for label, names in ((ALL_AT_ONCE, TOGETHER), ("Other routes at once", OTHER_ROUTES)):
            await _round(label, [*names], seconds, gateway, process, found, timed=not quick)
        dropped = await gateway.metric("gateway_log_lines_dropped_total")
        found.at_least("Log lines that were dropped, unread", dropped, 0 if quick else 1)

        async def at_rest() -> bool:
            return not await gateway.metric("gateway_memory_held_bytes")

        await gateway.until(at_rest, "all memory to be given back")
    peak = max(row["Peak memory, MiB"] for row in found.inputs.values())
    found.at_most("Peak memory, MiB", peak, CAP_MIB)
    return found


@contextmanager
def _unread_pipe(lab: Lab) -> Iterator[str]:
    os.mkfifo(path := str(lab.folder / "unread"))
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield path
    finally:
        os.close(reader)


async def _start(lab: Lab, stdout: str) -> Process:
    replicas = [lab.module("fleet.abuse.backend") for _ in range(_REPLICAS)]
    keys = [
        {"name": "bystander", "key": KEY},
        {"name": "abuser", "key": ABUSER},
        {"name": "limited", "key": LIMITED, "tokens_per_minute": 20_000},
    ]
    models: Json = {MODEL: {}, IMPATIENT: {"total_timeout": 2}, HOSTED: {"dialect": "openai"}}
    models[vector_backend.MODEL] = {"backends": lab.module("vector_backend").url}
    gateway = lab.gateway(
        stdout=stdout,
        backends=[replica.url for replica in replicas],
        replica_concurrency=128 // _REPLICAS,
        models=models,
        keys=keys,
    )
    resource.prlimit(gateway.pid, resource.RLIMIT_DATA, (CAP_MIB * MIB, CAP_MIB * MIB))
    return await gateway.finds((len(models) - 1) * _REPLICAS + 1)


async def _round(
    label: str,
    names: list[str],
    seconds: float,
    gateway: Process,
    process: Executor,
    found: Findings,
    timed: bool,
) -> None:
    gateway.peak_memory()
    async with bystander(gateway.port) as seen:
        outcomes = await asyncio.get_running_loop().run_in_executor(
            process, abuser.send, gateway.port, names, seconds
        )
    row = found.inputs[label] = {
        "Replies": sum(one.statuses.total() for one in outcomes.values()),
        "Slowest refusal, ms": 1000 * max(one.slowest_refusal for one in outcomes.values()),
        "Other key's requests": seen.requests,
        "Failed": len(seen.failures),
        "Gap at p99, ms": 1000 * percentile(seen.gaps, 0.99),
        "Chat at p99, ms": 1000 * percentile(seen.chats, 0.99),
        "Slowest probe, ms": 1000 * max(seen.probes),
        "Peak memory, MiB": gateway.peak_memory(),
    }
    found.problems += [f"{label}: the other key got {failure}" for failure in seen.failures[:3]]
    for name, outcome in outcomes.items():
        # Together they use up their key's memory. A waiting stream's heartbeat sends a 200.
        allowed = ABUSES[name].statuses | ({200, 429} if len(names) > 1 else set())
        if wrong := outcome.statuses.keys() - allowed:
            found.problems.append(f"{label}: {name} got {sorted(wrong)}")
        if timed and (took := 1000 * outcome.slowest_refusal) > _REFUSAL_MS:
            found.problems.append(f"{label}: {name} was refused after {took:.0f} ms")
    for figure, most in (("Gap at p99, ms", _GAP_MS), ("Slowest probe, ms", _PROBE_MS)):
        if timed and row[figure] > most:
            found.problems.append(f"{label}: {figure}: {row[figure]:.0f}, above {most}")
