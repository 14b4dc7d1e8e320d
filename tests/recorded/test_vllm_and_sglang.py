"""What vLLM 0.35.0 and SGLang 1.0.1 really said, serving the model of tests/live/probe_model.py.

The gateway must make the right answer of it, and the scripted engines must say the same.
"""

import math
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from tokenizers import Tokenizer

from tests.live import probe_model
from tests.live.probe_model import EOS, IDS, NAME, PIECES, POISON, SPECIAL_TOKENS, UNKNOWN
from tests.support import recordings
from tests.support.backends.script import NAN, Token
from tests.support.backends.sglang import SGLang
from tests.support.backends.vllm import Vllm
from tests.support.served import COMPLETIONS, PLAIN, serve_many

FOLDER = "/models/gateway-probe"
ENGINES = {
    "vllm": partial(Vllm, names=(NAME,), root=FOLDER),
    "vllm-rust": partial(Vllm, names=(NAME,), root=FOLDER, rust=True),
    "sglang": partial(SGLang, name=NAME, path=FOLDER),
    "sglang-incremental": partial(SGLang, name=NAME, path=FOLDER, incremental=True),
    "sglang-rust": partial(SGLang, name=NAME, path=FOLDER, rust=True),
}
ROWS = {engine: recordings.load(engine) for engine in ENGINES}


def rows(*cases):
    """Each recording of these cases, streamed or not, as (engine, name, case)."""
    found = [
        pytest.param(engine, name, case, id=f"{engine}-{name}")
        for engine in ENGINES
        for name in ROWS[engine]
        if (case := name.removesuffix("-stream")) in cases or not cases
    ]
    assert {one.values[2] for one in found} >= set(cases)
    return pytest.mark.parametrize(("engine", "name", "case"), found)


def utf8_of(piece):
    if piece.startswith("<0x"):
        return bytes.fromhex(piece[3:5])
    return piece.replace("▁", " ").encode()


@cache
class ProbeModel:
    pieces = tuple(map(utf8_of, PIECES))
    special_tokens = SPECIAL_TOKENS

    def __init__(self):
        self._temporary = TemporaryDirectory(prefix="probe-model-")
        self.folder = probe_model.write(Path(self._temporary.name))
        self._tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json")).compile()

    def encode(self, text, add_special=True):
        return list(self._tokenizer.encode(text, add_special_tokens=add_special).ids)

    def decode(self, ids):
        return self._tokenizer.decode(ids, skip_special_tokens=False)


# The gateway, given what the engines said

LONG = "count" + " one" * 140
HALF_A_CHARACTER = [IDS[one] for one in ("<s>", "▁count", "▁", "。", "<0xE6>", "<0x98>")]
# The prompt, other fields, and then the text, the finish reason and the count of tokens.
ANSWERS = {
    "end": ("count three", {}, " four five", "stop", 3),
    "limit": ("count", {"max_tokens": 2}, " one two", "length", 2),
    "stop": ("count", {"stop": "e tw"}, " on", "stop", 2),
    "stop-id": ("leak", {"stop": "<s>"}, " left", "stop", 2),
    "special": ("leak", {}, " left right", "stop", 4),
    "emoji": ("dice", {}, "🎲 ok", "stop", 6),
    "cut-emoji": ("dice", {"max_tokens": 3}, "", "length", 3),
    "cut-chinese": ("。", {"max_tokens": 8}, "春天", "length", 8),
    "replacement": ("broken", {}, "a\ufffd", "stop", 5),
    "replacement-at-limit": ("broken", {"max_tokens": 4}, "a\ufffd", "length", 4),
    "after-bytes": ("春天", {"max_tokens": 7}, "的花。", "length", 7),
    "after-replacement": ("count \ufffd", {"max_tokens": 3, "min_tokens": 1}, "}", "stop", 2),
    "after-half-a-character": (HALF_A_CHARACTER, {"max_tokens": 4}, "\ufffd天", "length", 4),
    "bare-special": ("leak", {}, " left right", "stop", 4),
    "bare-cut-chinese": ("。", {"max_tokens": 5}, "春", "length", 5),
    "bare-replacement": ("broken", {}, "a\ufffd", "stop", 5),
    "ignore-eos": ("count four", {"max_tokens": 3, "ignore_eos": True}, " five", "length", 3),
    "min-tokens": ("count five", {"max_tokens": 3, "min_tokens": 2}, "}}", "stop", 3),
}
ENTRIES = {
    "end": [" four", " five"],
    "emoji": ["", "", "", "🎲", " ok"],
    "cut-chinese": ["", "", "春", "", "", "天", "", ""],
    "replacement": ["a", "", "", "\ufffd"],
    "after-bytes": ["", "", "的", "", "", "花", "。"],
}
# The error's code, and words of its message.
REFUSALS = {
    "nan": ("nan_output", "NaN"),
    "unknown-adapter": ("invalid_request", "no such adapter"),
    "bad-regex": ("invalid_request", "regex"),
    "prompt-too-long": ("context_length_exceeded", "4097 tokens"),
    "prompt-fills-context": ("context_length_exceeded", "prompt is too long"),
    "limit-too-high": ("context_length_exceeded", "2 tokens plus 4095"),
    "too-many-alternatives": ("unsupported_parameter", "at most 20"),
    "unknown-id": ("invalid_request", "out of vocabulary"),
    "high-penalty": ("invalid_request", "repetition_penalty must be in"),
    "unknown-parameter": ("invalid_request", "unknown field"),
}


def replaying(engine):
    """A backend whose other routes answer as recorded, too."""
    backend = ENGINES[engine](model=ProbeModel())
    routes = backend.routes()
    for row in ROWS[engine].values():
        if row["request"]["method"] == "GET" and row["response"]["status"] == 200:
            (reply,) = recordings.records(row["response"])
            routes[f"GET {row['request']['path']}"] = lambda body, reply=reply: reply
    backend.routes = lambda: routes
    return backend


@pytest.fixture(scope="module")
def fleet():
    models = {
        engine + suffix: (replaying(engine), {"tokenizer": str(ProbeModel().folder)} | own)
        for engine in ENGINES
        for suffix, own in (("", {}), ("-bare", {"nan_check": False}))
    }
    with serve_many(models, **PLAIN) as fleet:
        yield fleet


def replay(fleet, engine, name, prompt, **fields):
    """The gateway's answer, and the call that it made."""
    served = fleet[engine + "-bare" * name.startswith("bare")]
    served.backend.play(recordings.replayed(ROWS[engine][name]))
    fields = {"temperature": 0, "max_tokens": 20, "stream": name.endswith("-stream")} | fields
    return served.complete(prompt, **fields), served.backend.call


@rows(*ANSWERS)
def test_an_answer(fleet, engine, name, case):
    prompt, fields, text, finish, count = ANSWERS[case]
    answer, call = replay(fleet, engine, name, prompt, **fields)
    assert (answer.outcome, answer.counts[1]) == ((text, finish), count)
    assert call.body == ROWS[engine][name]["request"]["body"], "record it again"


@rows(*ENTRIES)
def test_each_token_has_its_own_text(fleet, engine, name, case):
    prompt, fields, *_ = ANSWERS[case]
    answer, _ = replay(fleet, engine, name, prompt, logprobs=0, **fields)
    assert [entry["token"] for entry in answer.choice.logprobs] == ENTRIES[case]


@rows("alternatives")
def test_alternatives_keep_their_spaces(fleet, engine, name, case):
    answer, _ = replay(fleet, engine, name, "count", max_tokens=2, logprobs=3)
    top = answer.choice.logprobs[1]["top_logprobs"]
    assert [(one["token"], round(one["logprob"])) for one in top] == [
        *((" two", 0), ("}", -8), (" other", -9))
    ]


@rows("scoring")
def test_a_scored_prompt(fleet, engine, name, case):
    served = fleet[engine]
    served.backend.play(recordings.replayed(ROWS[engine][name]))
    body = served.body({"prompt": "count one 春", "max_tokens": 0, "echo": True, "logprobs": 2})
    scored = fleet.gateway.http.post(COMPLETIONS, json=body).json()["choices"][0]["logprobs"]
    assert scored["tokens"] == [" count", " one", " ", "", "", "春"]
    assert list(map(round, scored["token_logprobs"][1:])) == [0, -30, -30, 0, 0]
    assert scored["top_logprobs"][2].keys() == {" ", " two", "}"}


@rows("scoring-nan")
def test_nan_in_a_scored_prompt(fleet, engine, name, case):
    answer, _ = replay(fleet, engine, name, "count poison one", max_tokens=0, echo=True, logprobs=0)
    assert answer.failure == (422, "nan_output")


@rows("uncached", "cached", "other-salt")
def test_cached_tokens_are_the_engines_own(fleet, engine, name, case):
    answer, _ = replay(fleet, engine, name, LONG, max_tokens=1)
    hit = 128 if engine.startswith("vllm") else 141  # whole blocks, or all but the last token
    assert answer.usage["prompt_tokens_details"]["cached_tokens"] == hit * (case == "cached")


@rows(*REFUSALS)
def test_a_refusal(fleet, engine, name, case):
    answer, _ = replay(fleet, engine, name, "count")
    code, words = REFUSALS[case]
    assert answer.error["code"] == code and words.lower() in answer.error["message"].lower()


@pytest.mark.parametrize("engine", ENGINES)
def test_the_context_is_found(fleet, engine):
    answer = fleet[engine].complete("count", max_tokens=5000)
    assert answer.blames("context of 4096" if engine.startswith("vllm") else "context of 409")


# The scripted engines, given what the engines were asked

FOLLOWS = {one: then for line in probe_model.SAYINGS for one, then in pairwise(line)}
# Fields that no dialect reads, and that the scripted engines therefore leave out.
UNREAD = {
    "vllm": [
        *(".service_tier", ".system_fingerprint", ".kv_transfer_params", ".ec_transfer_params"),
        *(".metrics", ".data[].permission", ".usage.completion_tokens_details"),
        *(".choices[].weight_versions", ".choices[].routed_experts"),
        *(".choices[].logprobs.text_offset", ".usage.prompt_tokens_details.created_cache_tokens"),
        ".usage.prompt_tokens_details.multimodal_tokens",
    ],
    "sglang": [
        f".meta_info.{name}"
        for name in (
            *("weight_version", "num_retractions", "reasoning_tokens", "dp_rank", "storage_"),
            *(
                "cached_tokens_details",
                "output_token_logprobs_length",
                "finish_reason.ignored_stop",
            ),
            *("forward_entry_time", "prefill_", "queue_time", "e2e_latency", "request_", "api_"),
            *("first_token_latency", "response_sent", "decode_throughput", "other_queue"),
            *("before_queue", "after_prefill"),
        )
    ],
}


def token_of(piece, after, logprob=-1.0):
    def plain(one, logprob, top=()):
        special = one in SPECIAL_TOKENS
        return Token(utf8_of(one), logprob, special, one == EOS, top, IDS[one])

    likeliest = (FOLLOWS.get(after, EOS), *probe_model.RUNNERS_UP)
    return plain(piece, logprob, tuple(plain(one, logprob) for one in likeliest))


def as_the_model_would(call):
    if IDS[POISON] in call.prompt_ids:
        return [token_of(UNKNOWN, UNKNOWN, NAN)] * call.max_tokens
    least = call.body.get("min_tokens") or call.body.get("sampling_params", {}).get(
        "min_new_tokens"
    )
    script, last = [], PIECES[call.prompt_ids[-1]]
    while len(script) < call.max_tokens:
        piece = FOLLOWS.get(last, "}" if len(script) < (least or 0) else EOS)
        script.append(token_of(piece, last))
        last = piece
    return script


def scored_by_the_model(ids):
    logprob = NAN if IDS[POISON] in ids else -1.0
    return [token_of(PIECES[id], PIECES[before], logprob) for before, id in pairwise(ids)]


def essentials(value):
    """All but what varies from run to run: names, times, the size of logprobs, and wording."""
    if isinstance(value, list):
        return list(map(essentials, value))
    if isinstance(value, dict):
        varying = ("id", "created", "rank", "message", "type", "error")
        return {name: essentials(one) for name, one in value.items() if name not in varying}
    return math.floor(value / 9999 + 0.5) if isinstance(value, float) else value


def keeping(value, like):
    """The part of a real record for which a scripted one has a field."""
    if isinstance(value, dict) and isinstance(like, dict):
        return {name: keeping(value[name], like[name]) for name in value if name in like}
    if isinstance(value, list) and isinstance(like, list) and len(value) == len(like):
        return list(map(keeping, value, like))
    return value


def find(value, name):
    """Every value of that name, at any depth."""
    if isinstance(value, dict):
        return [value[name]] if name in value else find(list(value.values()), name)
    return [one for part in value for one in find(part, name)] if isinstance(value, list) else []


def record_ends(said):
    """A real engine merges records when its reader lags, so the scripted one is told where."""
    if sizes := [len(ids) for ids in find(said, "token_ids")]:
        return {sum(sizes[:at]) for at in range(len(sizes) + 1)}
    return set(find(said, "completion_tokens"))


@pytest.fixture(scope="module")
def scripted():
    backends = {engine: make(model=ProbeModel()) for engine, make in ENGINES.items()}
    for backend in backends.values():
        backend.score = scored_by_the_model
        backend.start()
    yield backends
    for backend in backends.values():
        backend.stop()


@rows()
def test_the_scripted_engine_says_the_same(scripted, engine, name, case):
    backend, row = scripted[engine], ROWS[engine][name]
    real = recordings.records(row["response"])
    backend.play_by(as_the_model_would)
    backend.record_ends = record_ends(real)
    backend.cached_tokens = next(iter(find(real, "cached_tokens")), 0)
    ours = recordings.records(recordings.send(backend.url, row["request"]))
    unread = UNREAD[backend.dialect]
    if case in ("model-info", "server-info"):  # hundreds of settings, of which it has a few
        unread = [f".{setting}" for setting in real[0].keys() - ours[0].keys()]
        ours[0] |= {key: real[0][key] for key in ("dtype", "max_req_len") if key in ours[0]}
    recordings.assert_agrees(backend, row, lambda record: None, unread)
    assert essentials(ours) == essentials(keeping(real, ours))
    for words, message in zip(find(ours, "message"), find(real, "message"), strict=True):
        assert words in message
