"""Input past each limit, and the heaviest input within them, under a cap on memory."""

import asyncio
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from time import perf_counter

import orjson

from benchmarks import fast_backend
from benchmarks.answers import Answer, expect, read_answer
from benchmarks.client import CHAT, COMPLETIONS, Client, Failure, Reply, fetch
from benchmarks.fleet.findings import Findings
from benchmarks.lab import MIB, Lab, Process
from benchmarks.load import TOKENS, Question, prose, question, settled_cpu
from benchmarks.tgi import MODEL
from gateway.core.request import Json

# The kernel's cap counts memory that is only reserved too, and orjson reserves 160 bytes for each
# item of a list. What is resident, which a container's limit counts, has a budget of its own.
CAP_MIB, RESIDENT_MIB = 2048, 768
SMALL_CONTEXT = 8192
_BODY_BYTES = 16 * MIB - 1024
_PROMPTS = {"100 KB": 10**5, "1 MB": 10**6, "10 MB": 10**7}
# Ten times the prompt may cost this many times as much. Quadratic growth would give 100.
_LINEAR = 25
_HELLO = {"role": "user", "content": "Hello"}


def _refusal(path: str, code: str, **fields: object) -> Question:
    usual: Json = {"messages": [_HELLO]} if path == CHAT else {"prompt": "Hello"}
    return Question(path, orjson.dumps({"model": "small"} | usual | fields), Answer(error=code))


def _many(item: object, size: int) -> orjson.Fragment:
    """A list of so many bytes."""
    one = orjson.dumps(item)
    return orjson.Fragment(b"[%s]" % b",".join([one] * (size // (len(one) + 1))))


def _past_limits(size: int) -> Iterator[tuple[str, Question]]:
    bad, long = "invalid_request", "context_length_exceeded"

    def saying(text: str) -> Json:
        return {"messages": [{"role": "user", "content": text}]}

    def nested(depth: int) -> orjson.Fragment:
        return orjson.Fragment(b"[" * depth + b"]" * depth)

    yield "Body over 16 MiB", _refusal(CHAT, "request_too_large", **saying("a" * 16 * MIB))
    yield "JSON 129 deep", _refusal(CHAT, bad, metadata=nested(128))
    yield "n of 129", _refusal(CHAT, bad, n=129)
    yield "2,049 choices", _refusal(COMPLETIONS, bad, prompt=["a"] * 683, n=3)
    yield "65 stops", _refusal(CHAT, bad, stop=[str(one) for one in range(65)])
    yield "A stop of 1,025 characters", _refusal(CHAT, bad, stop="a" * 1025)
    yield "max_tokens past the context", _refusal(COMPLETIONS, long, max_tokens=SMALL_CONTEXT)
    yield "A prompt past the context", _refusal(CHAT, long, **saying(" a" * SMALL_CONTEXT))
    yield "39,000 messages, past the context", _refusal(CHAT, long, messages=[_HELLO] * 39_000)
    yield "Over 200,000 JSON items", _refusal(CHAT, bad, metadata=[[]] * 200_000)
    yield "8,000,000 token ids", _refusal(COMPLETIONS, bad, prompt=_many(1, 16_000_000))
    ids = [1000] * 1_990_000
    yield "1,990,000 token ids, past the context", _refusal(COMPLETIONS, long, prompt=ids)
    full = f"{round(size / MIB)} MiB of"
    yield f"{full} nesting", _refusal(CHAT, bad, metadata=nested(size // 2))
    yield f"{full} stops", _refusal(CHAT, bad, stop=_many("a", size))
    yield f"{full} prose", _refusal(CHAT, long, **saying(prose(size)))
    yield f"{full} one word", _refusal(CHAT, long, **saying("a" * size))
    yield f"{full} special tokens", _refusal(CHAT, long, **saying("<|im_end|>" * (size // 10)))
    yield f"{full} messages", _refusal(CHAT, bad, messages=_many(_HELLO, size))
    yield f"{full} prompts", _refusal(COMPLETIONS, bad, prompt=_many("a", size))
    yield f"{full} empty lists", _refusal(CHAT, bad, metadata=_many([], size))


def _within_limits(size: int) -> Iterator[tuple[str, Question]]:
    for label, length in _PROMPTS.items():
        yield f"{label} prompt", question(length)
    full, asked = f"{round(size / MIB)} MiB", question()
    body = orjson.loads(asked.body)
    turns = [{"role": role, "content": prose(1000)} for role in ("assistant", "user")]
    body["messages"] += turns * (size // 2100)
    yield f"{full} in 1 KB messages", Question(CHAT, orjson.dumps(body), asked.expected)
    prompts = [fast_backend.order(one, 0, False) + prose(size // 2048 - 20) for one in range(2048)]
    texts = {one: fast_backend.answer_text(one, TOKENS) for one in range(2048)}
    usage = 2048 * fast_backend.PROMPT_TOKENS, 2048 * TOKENS
    body = {"model": MODEL, "prompt": prompts, "max_tokens": TOKENS}
    expected = Answer(texts, dict.fromkeys(texts, "length"), usage)
    yield f"{full} in 2,048 prompts", Question(COMPLETIONS, orjson.dumps(body), expected)


@dataclass(frozen=True)
class _Cost:
    reply: Reply
    cpu: float
    stall: float  # the longest silence of a stream that should get a token every 10 ms
    peak: float


async def _beside_a_stream(gateway: Process, asked: Question) -> _Cost:
    arrivals: list[float] = []
    flowing, over = asyncio.Event(), False

    def watch(data: bytes) -> None:
        arrivals.append(perf_counter())
        flowing.set()

    async def stream() -> None:
        with Client(gateway.port) as client:
            while not over:
                other = question(gap_ms=10, tokens=8)
                body = other.body.replace(MODEL.encode(), b"bystander")
                expect(await client.send(other.path, body, watch), other.expected)

    async def heavy() -> tuple[Reply, float]:
        nonlocal over
        await flowing.wait()
        before = gateway.cpu()
        reply = await fetch(gateway.port, asked.path, asked.body)
        await asyncio.sleep(0.02)  # freeing a large request takes time too
        over = True
        return reply, await settled_cpu(gateway) - before

    gateway.peak_memory()
    _, (reply, cpu) = await asyncio.gather(stream(), heavy())
    stall = max(later - earlier for earlier, later in pairwise(arrivals))
    return _Cost(reply, cpu, stall, gateway.peak_memory())


async def limits(lab: Lab, quick: bool) -> Findings:
    """Limits and heavy input"""
    # The bystander has a backend of its own, so that only the gateway can stall it.
    busy, calm = lab.module("fast_backend"), lab.module("fast_backend")
    models = {
        MODEL: {"backends": busy.url},
        "small": {"backends": busy.url, "context_length": SMALL_CONTEXT},
        "bystander": {"backends": calm.url},
    }
    gateway = lab.gateway(models=models)
    resource.prlimit(gateway.pid, resource.RLIMIT_DATA, (CAP_MIB * MIB, CAP_MIB * MIB))
    await gateway.finds(len(models))
    await _beside_a_stream(gateway, question())
    found = Findings({"RLIMIT_DATA": f"{CAP_MIB} MiB", "context_length to refuse": SMALL_CONTEXT})
    idle = found.figures["Memory before, MiB"] = gateway.memory()
    size, patience = (2 * MIB, float("inf")) if quick else (_BODY_BYTES, 1)
    costs = {}
    for label, asked in (*_within_limits(size), *_past_limits(size)):
        try:
            cost = costs[label] = await _beside_a_stream(gateway, asked)
        except (Failure, ConnectionError) as error:
            found.problems.append(f"{label}: another stream broke: {error}\n{gateway.last_words()}")
            return found
        refused = asked.expected.error is not None
        if (answer := read_answer(cost.reply)) != asked.expected:
            found.problems.append(f"{label}: HTTP {cost.reply.status}, {str(answer)[:200]}")
        if refused and cost.reply.seconds > patience:
            found.problems.append(f"{label}: the refusal took {cost.reply.seconds:.2f} s")
        if cost.stall > patience:
            found.problems.append(f"{label}: another stream stalled for {cost.stall:.2f} s")
        found.inputs[label] = {
            "Status": cost.reply.status,
            "Reply, ms": 1000 * cost.reply.seconds,
            "CPU, ms": 1000 * cost.cpu,
            "Longest gap in another stream, ms": 1000 * cost.stall,
            "Peak memory, MiB": cost.peak,
        }
    found.at_most("Peak memory, MiB", max(cost.peak for cost in costs.values()), RESIDENT_MIB)
    small, large = costs["1 MB prompt"], costs["10 MB prompt"]
    found.at_most("CPU for 10 MB over that for 1 MB", large.cpu / small.cpu, _LINEAR * patience)
    growth = (large.peak - idle) / max(1, small.peak - idle)
    found.at_most("Memory for 10 MB over that for 1 MB", growth, _LINEAR)
    return found
