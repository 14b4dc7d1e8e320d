"""A real llama.cpp server is killed in mid-answer, and a second one finishes the stream."""

import sys
from itertools import pairwise
from time import perf_counter

import orjson

from benchmarks.answers import read_answer
from benchmarks.client import COMPLETIONS, KEY, fetch
from benchmarks.fleet.findings import Findings
from benchmarks.lab import Lab, Process, free_port
from benchmarks.tgi import MODEL
from gateway.local import child
from gateway.local.weights import find_model

# The model is sure of every token of this, so rounding cannot send two servers different ways.
_PROMPT = "Count: " + ", ".join(map(str, range(1, 11))) + ","
_KILL_AFTER = 10  # pieces of the stream


def start_engine(lab: Lab, context: int) -> Process:
    port, gguf = free_port(), str(find_model(MODEL).gguf)
    settings = {"gguf": gguf, "name": MODEL, "token": KEY, "context_length": context, "port": port}
    command = [sys.executable, "-P", child.__file__]
    return lab.start("llama.cpp", port, command, stdin=orjson.dumps(settings) + b"\n")


async def engines(lab: Lab, quick: bool) -> Findings:
    """A real engine killed in mid-answer"""
    found = Findings({"cache": "off"})
    servers = [start_engine(lab, 512) for _ in range(2)]
    backends = [server.url for server in servers]
    gateway = lab.gateway(backends=backends, backend_token=KEY, tokenizer=MODEL, **found.settings)
    await gateway.finds(len(servers))
    tokens = 100 if quick else 200
    request = {"prompt": _PROMPT, "max_tokens": tokens, "temperature": 0, "stream": True}
    body = orjson.dumps(request | {"stream_options": {"include_usage": True}})
    idle = {server: server.cpu() for server in servers}
    undisturbed = read_answer(await fetch(gateway.port, COMPLETIONS, body))
    # The same prompt goes to the same replica again.
    writer = max(servers, key=lambda server: server.cpu() - idle[server])
    arrivals = []

    def watch(data: bytes) -> None:
        arrivals.append(perf_counter())
        if len(arrivals) == _KILL_AFTER:
            writer.kill()

    answer = read_answer(await fetch(gateway.port, COMPLETIONS, body, watch))
    found.at_least("Tokens in the answer", answer.usage[1] if answer.usage else 0, tokens)
    found.at_least("Failovers", await gateway.metric("gateway_retries_total", kind="failover"))
    found.at_most("Differs from an undisturbed answer", int(answer != undisturbed), 0)
    if found.problems:
        found.problems.append(f"expected {undisturbed}, got {answer}")
        return found
    gaps = sorted(1000 * (later - earlier) for earlier, later in pairwise(arrivals))
    found.figures["Usual gap between tokens, ms"] = gaps[len(gaps) // 2]
    found.figures["Longest gap, ms"] = gaps[-1]
    return found
