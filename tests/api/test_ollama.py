"""What only Ollama does, scripted and replayed from recordings of the real server."""

import json
from pathlib import Path

import httpx
import pytest

from gateway.dialects import DIALECTS
from gateway.dialects.base import Wanted
from tests.support.backends.ollama import Ollama
from tests.support.backends.script import EOS, Raw, special
from tests.support.model import CHATML, END_OF_TURN, FILENAME, SPECIAL_TOKENS, tiny_model
from tests.support.served import PLAIN, serve_many
from tests.support.shared_data import json_lines
from tests.support.waiting import eventually

RECORDED = {row["name"]: row for row in json_lines(Path(__file__).parents[1] / "data/ollama.jsonl")}
SEVERAL = ("tiny:latest", "other:7b")
EMOJI = [b"\xf0\x9f", b"\x98", b"\x80"]
FILES = {"tokenizer": str(tiny_model().folder)}


def recorded(name):
    return json.loads(RECORDED[name]["response"]["body"])


class RecordedOllama(Ollama):
    def __init__(self):
        super().__init__(names=("smol:latest",))

    def routes(self):
        names = {"GET /api/version": "version", "GET /api/tags": "tags", "POST /api/show": "show"}
        return {route: lambda body, name=name: recorded(name) for route, name in names.items()}


@pytest.fixture(scope="module")
def fleet():
    def large(**shown):
        return Ollama(context=32768, shown=shown)

    models = {
        "recorded": (RecordedOllama(), {"chat_template": CHATML}),
        "plain": (Ollama(), FILES | {"retries": 2}),
        "no-files": (Ollama(), {"chat_template": CHATML}),
        "other:7b": Ollama(names=SEVERAL),
        "chosen": (Ollama(names=SEVERAL), {"backend_model": "tiny:latest"}),
        "default-context": large(),
        "stored-context": large(parameters="num_thread   1\nnum_ctx      8192"),
        "set-context": (large(parameters="num_ctx 8192"), {"context_length": 16384}),
        "excess-context": (large(), {"context_length": 10**6}),
        "vision": (Ollama(shown={"capabilities": ["completion", "vision"]}), FILES),
        "new": (Ollama("0.30.0"), FILES),
        "cached": (Ollama(), {"cache": "all"}),
    }
    with serve_many(models, **PLAIN) as fleet:
        yield fleet


@pytest.mark.parametrize(("name", "sent"), [("other:7b", "other:7b"), ("chosen", "tiny")])
def test_which_of_its_models_is_asked(fleet, name, sent):
    served = fleet[name]
    assert served.complete().text == "Hello world"
    assert served.backend.call.body["model"] == sent


@pytest.mark.parametrize(
    ("name", "size"), [("default", 4096), ("stored", 8192), ("set", 16384), ("excess", 32768)]
)
def test_the_context_is_always_sent(fleet, name, size):
    served = fleet[f"{name}-context"]
    served.complete()
    assert served.backend.call.body["options"]["num_ctx"] == size


def test_without_files_a_long_prompt_is_refused_and_not_cut(fleet, stream):
    answer = fleet["no-files"].complete(" la" * 5000, stream=stream)
    assert answer.failure == (400, "context_length_exceeded") and answer.blames("4096")


def test_without_files_special_tokens_are_learnt_from_the_server(fleet, stream):
    served = fleet["no-files"]
    served.backend.play("a", special(FILENAME), "b", "7", "c")
    answer = served.chat(" ".join(SPECIAL_TOKENS), stop="7", stream=stream)
    seen = served.backend.calls[0].prompt_ids
    assert (answer.text, answer.counts) == ("ab", (len(seen), 4))
    assert sum(index < len(SPECIAL_TOKENS) for index in seen) == 3
    served.backend.play(EOS)
    assert served.chat(stop=END_OF_TURN, stream=stream).outcome == ("", "stop")


@pytest.mark.parametrize("script", [["0"] * 40, [" ", "\n"] * 20], ids=["digits", "blanks"])
def test_an_answer_that_it_drops_for_repeating_is_not_the_replicas_fault(fleet, stream, script):
    served = fleet["plain"]
    served.backend.play(*script)
    for _ in range(8):
        assert "repeating itself" in served.chat(stream=stream).error["message"]
    assert len(served.backend.calls) == 8
    served.backend.play(*script[:30])
    assert served.chat(stream=stream).text == "".join(script[:30])


def test_an_image_tag_is_not_looked_up(fleet):
    served = fleet["vision"]
    served.chat("see [img-0]")
    assert "[img-" not in served.backend.call.prompt
    assert served.complete("[img-0]").status == 400


def test_a_long_grammar_gets_room_or_is_refused(fleet):
    def ask(count):
        fields = {
            f"n{n}": {"type": "integer", "minimum": 1, "maximum": 10**9} for n in range(count)
        }
        served = fleet["plain"]
        served.backend.play("{}")
        return served.chat(
            response_format={"type": "json", "value": {"properties": fields}}
        ), served

    answer, served = ask(100)
    assert answer.text == "{}" and len(json.dumps(served.backend.call.grammar)) > 100_000
    assert ask(1000)[0].failure == (400, "unsupported_parameter")


def test_a_repetition_penalty_is_sent_once_every_runner_applies_it(fleet):
    served = fleet["new"]
    assert "x-gateway-ignored" not in served.chat(repetition_penalty=1.5).headers
    assert served.backend.call.sampling["repetition_penalty"] == 1.5


def test_the_vocabulary_is_read_once_for_each_digest(fleet):
    served = fleet["cached"]
    assert [served.complete("Same").cache for _ in range(2)] == ["miss", "hit"]
    eventually(lambda: served.backend.paths.count("/api/tags") > 2)
    assert "/api/show" not in served.backend.paths
    served.backend.digest = "0" * 64
    eventually(lambda: served.complete("Same").headers.get("x-cache") == "miss")
    assert served.backend.paths.count("/api/show") == 1


async def test_a_model_from_the_hub_names_its_repository():
    backend = Ollama(names=("hf.co/acme/tiny:Q4_K_M",))

    async def fetch(path, body):
        return backend.routes()[f"{'POST' if body else 'GET'} {path}"](body)

    with backend:
        facts = (await DIALECTS["ollama"].detect(fetch, Wanted())).facts
    assert (facts.repository, facts.repository_revision) == ("acme/tiny", None)


# The result, and the tokens generated.
RESULTS = {
    "greedy-eos": (("4*2 = 8.", "stop"), 8),
    "greedy-eos-stream": (("4*2 = 8.", "stop"), 8),
    "logprobs-eos": (("4*2 = 8.", "stop"), 8),
    "logprobs-stream": (("4*", "length"), 2),
    "length-stream": ((" five, six, seven", "length"), 5),
    "emoji-cjk-logprobs": (('"😀"', "stop"), 6),
    "emoji-cjk-logprobs-stream": (('"😀"', "stop"), 6),
    "emoji-cut-mid-character": (("", "length"), 1),
    "emoji-cut-mid-character-stream": (("", "length"), 1),
    "special-token-in-output": (("assistant\n", "length"), 4),
    "special-token-in-output-stream": (("assistant\n", "length"), 4),
    "empty-output": ("empty_output", None),
    "empty-output-stream": ("empty_output", None),
    "empty-prompt": ("backend_error", None),
    "repeat-limit-abort": ("backend_error", None),
    "repeat-limit-abort-stream": ("backend_error", None),
    "nan-logits-logprobs": ("nan_output", None),
    "context-overflow-truncate-false": ("context_length_exceeded", None),
    "bad-schema": ("invalid_request", None),
    "bad-format-string": ("invalid_request", None),
    "bad-temperature-type": ("invalid_request", None),
    "stop-as-string": ("invalid_request", None),
    "regex-via-schema-shorthand": ("backend_error", None),
    "unknown-model": ("backend_error", None),
}


def replay(served, name, **fields):
    asked, reply = RECORDED[name]["request"]["body"], RECORDED[name]["response"]
    kind = {"content-type": reply["headers"]["content-type"]}
    served.backend.play(Raw(reply["status"], reply["body"], kind))
    limit = asked["options"]["num_predict"]
    return served.chat(max_tokens=limit, stream=asked["stream"], **fields)


@pytest.mark.parametrize("name", RESULTS)
def test_recorded_output(fleet, name):
    answer = replay(fleet["recorded"], name)
    result = answer.error["code"] if answer.error else answer.outcome
    assert (result, answer.usage and answer.counts[1]) == RESULTS[name]


@pytest.mark.parametrize("suffix", ["", "-stream"])
def test_parts_of_a_recorded_character_get_their_true_bytes(fleet, suffix):
    entries = replay(
        fleet["recorded"], "emoji-cjk-logprobs" + suffix, logprobs=True
    ).choice.logprobs
    assert [bytes(entry["bytes"]) for entry in entries] == [b'"', *EMOJI, b'"']


@pytest.mark.parametrize("suffix", ["", "-stream"])
@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("emoji-cjk-logprobs", ['"', *EMOJI, '"']),
        ("emoji-cut-mid-character", EMOJI),
        ("repeat-limit-abort", ["."] * 60),
    ],
)
def test_the_scripted_ollama_answers_like_the_real_one(name, script, suffix):
    def essentials(body):
        return [
            [record.get(key) for key in ("response", "done", "done_reason", "eval_count")]
            + [(entry["token"], entry["bytes"]) for entry in record.get("logprobs", [])]
            for record in map(json.loads, body.splitlines())
        ]

    recording = RECORDED[name + suffix]
    body = recording["request"]["body"] | {"shift": False, "think": False, "top_logprobs": 0}
    body["options"] = body["options"] | {"stop": []}
    with Ollama(names=(body["model"],)) as backend:
        backend.play(*script)
        reply = httpx.post(f"{backend.url}/api/generate", json=body, trust_env=False)
    assert essentials(reply.text) == essentials(recording["response"]["body"])
