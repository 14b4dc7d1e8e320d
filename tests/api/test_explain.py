"""`gateway explain`, and the playground's route that gives the same explanation."""

import json
import random
import re
import shlex
from itertools import pairwise

import pytest
import yaml

from tests.support.agents import THINKER
from tests.support.backends.engines import ENGINES
from tests.support.backends.llamacpp import LlamaCpp
from tests.support.backends.script import NAN, Fault, Token, special
from tests.support.backends.sglang import SGLang
from tests.support.backends.tgi import Tgi, unflagged
from tests.support.commands import flags_of, run_command
from tests.support.gateway import REPOSITORY
from tests.support.model import END_OF_TURN, FILENAME, chatml, tiny_model
from tests.support.redis import run_redis
from tests.support.served import CHAT, COMPLETIONS, serve, user
from tests.support.waiting import eventually

EXPLAIN = "/playground/explain"
HI = {"messages": [user("Hi")]}
DIGITS = {"response_format": {"type": "regex", "value": "[0-9]+"}}
KEY = {"authorization": "Bearer secret-1"}


@pytest.fixture
def backend():
    with Tgi() as backend:
        yield backend


def explain(backend, request, *args):
    typed = request if isinstance(request, str) else json.dumps(request)
    done = run_command("explain", typed, "--json", "--backend", backend.url, *args)
    told = json.loads(done.stdout)
    assert done.exit_code == (0 if told["status"] == 200 else 1)
    return told


def removed(attempt):
    parts = [tuple(part) for token in attempt["tokens"] for part in token["parts"]]
    return [part for part in parts if part[1] != "kept"]


@pytest.mark.parametrize("engine", ENGINES)
def test_it_shows_what_the_backend_was_really_sent(engine, stream):
    backend, settings = ENGINES[engine]()
    with backend:
        backend.play("Hello", " worl", "d")
        told = explain(backend, HI | {"stop": "orl", "stream": stream}, *flags_of(settings))
    (call,), (attempt,) = told["calls"], told["attempts"]
    assert told["prompts"] == [chatml(("user", "Hi"))]
    assert (call["path"], call["payload"]) == (backend.call.path, backend.call.body)
    assert [token["text"] for token in attempt["tokens"][:2]] == ["Hello", " worl"]
    assert attempt["tokens"][1]["parts"] == [[" w", "kept"], ["orl", "trimmed"]]
    assert attempt["cleaned"] == told["reply"]["choices"][0]["message"]["content"] == "Hello w"
    assert told["notes"][0] == "Trimmed 'orl' at a stop sequence."


def test_a_payload_with_a_random_part_is_the_one_that_was_sent():
    with SGLang(flags={"enable_deterministic_inference": True}) as backend:
        (call,) = explain(backend, HI)["calls"]
    assert "sampling_seed" in call["payload"]["sampling_params"]
    assert call["payload"] == backend.call.body


def test_it_says_what_was_ignored_guarded_and_stripped(backend):
    backend.play("a", special(FILENAME), "b", unflagged(END_OF_TURN), "late")
    fields = {"presence_penalty": 1, "colour": "red", "temperature": 0.001}
    told = explain(backend, {"messages": [user(END_OF_TURN)]} | fields)
    assert told["notes"] == [
        "Ignored colour, presence_penalty: no effect on this backend or route.",
        "Decoded greedily, because the temperature is below 0.01.",
        "A message spells a special token. The model gets that spelling as plain text.",
        "Stripped '<filename>', which is a special token or a marker.",
        "Stripped '<|im_end|>', which is a special token or a marker.",
        "Dropped 'late<|im_end|>', which came after the answer had ended.",
    ]


def test_a_thought_is_told_from_a_stop():
    with Tgi(model=tiny_model(THINKER)) as backend:
        backend.play("<think>", "hm", "</think>", "X")
        (attempt,) = explain(backend, HI | {"stop": "X"})["attempts"]
    thought = [(text, "parsed") for text in ("<think>", "hm", "</think>")]
    assert removed(attempt)[:4] == [*thought, ("X", "trimmed")]


def test_every_attempt_at_a_format_is_shown(backend):
    backend.play_each(["one"], [Fault.ERROR], ["1"])
    told = explain(backend, HI | DIGITS)
    assert [call["payload"] for call in told["calls"]] == [call.body for call in backend.calls]
    assert [call["attempt"] for call in told["calls"]] == [1, 2, 2]
    assert [(one["cleaned"], bool(one["rejected"])) for one in told["attempts"]] == [
        ("one", True),
        ("1", False),
    ]
    notes = "\n".join(told["notes"])
    assert "Call 2 failed and was retried" in notes
    assert "Attempt 1: Rejected and retried, as it does not fit response_format" in notes


def test_each_choice_has_its_own_calls(backend):
    backend.play_by(lambda call: list(call.prompt.upper()))
    told = explain(backend, {"prompt": ["ab", "cd", "ef"], "stream": True})
    cleaned = {one["number"]: one["cleaned"] for one in told["attempts"]}
    pairs = {(call["payload"]["inputs"], cleaned[call["attempt"]]) for call in told["calls"]}
    assert pairs == {("ab", "AB"), ("cd", "CD"), ("ef", "EF")}


@pytest.mark.parametrize(
    ("script", "fields", "code", "note"),
    [
        (["a", Token("b", NAN)], {}, "nan_output", "Refused 'b', whose logprob is NaN."),
        ([], {}, "empty_output", "Stripped '<|im_end|>'"),
        (["one"], DIGITS | {"temperature": 0}, "format_violation", "Rejected, as it does not fit"),
        ([Fault.ERROR], {}, "backend_error", "Call 1 failed and was retried"),
    ],
)
def test_an_error_is_explained(backend, script, fields, code, note):
    backend.play(*script)
    told = explain(backend, HI | fields)
    assert told["reply"]["error"]["code"] == code
    assert told["calls"][0]["payload"] == backend.calls[0].body
    assert note in "\n".join(told["notes"])


def test_a_request_that_is_refused_shows_how_far_it_came(backend):
    limits = (9999, "many")
    too_long, wrong = (
        explain(backend, HI | {"max_tokens": one}, "--no-clamp-max-tokens") for one in limits
    )
    assert (too_long["status"], too_long["prompts"]) == (400, [chatml(("user", "Hi"))])
    assert (wrong["reply"]["error"]["param"], wrong["prompts"]) == ("max_tokens", [])
    assert too_long["calls"] == backend.calls == []


def test_a_fallback_is_named(backend, tmp_path):
    with LlamaCpp() as spare:
        backend.play(Fault.ERROR)
        models = {"a": {"backend": backend.url, "fallback": "b"}, "b": {"backend": spare.url}}
        (tmp_path / "two.yaml").write_text(yaml.safe_dump({"models": models, "retries": 0}))
        request = json.dumps(HI | {"model": "a"})
        done = run_command("explain", request, "--json", "--config", tmp_path / "two.yaml")
    told = json.loads(done.stdout)
    assert (told["status"], told["model"], told["cache_key"]) == (200, "b", None)
    assert [call["path"] for call in told["calls"]] == ["/generate", "/completion"]
    assert any(note.startswith("Fell back to the model b") for note in told["notes"])


def test_a_request_comes_as_words_a_file_or_standard_input(backend, tmp_path):
    def read(*args, **options):
        done = run_command("explain", *args, "--json", "--backend", backend.url, **options)
        return [json.loads(done.stdout)[name] for name in ("route", "status", "prompts")]

    (tmp_path / "request.json").write_text('{"inputs": "a b"}')
    chat = [chatml(("user", "a b"))]
    assert read("a", "b") == [CHAT, 200, chat]
    assert read("a b", "--route", COMPLETIONS) == [COMPLETIONS, 200, ["a b"]]
    assert read(f"@{tmp_path}/request.json") == ["/generate", 200, ["a b"]]
    assert read("-", stdin='{"input": "a b", "stream": true}') == ["/v1/responses", 200, chat]
    assert read("a b", "--route", "/v1/messages") == ["/v1/messages", 200, chat]


def test_anthropics_fields_imply_its_route_and_its_errors(backend):
    body = {"system": "Be brief.", "messages": [user("Hi")], "stream": True}
    told = explain(backend, body)
    assert (told["route"], told["reply"]["content"][0]["text"]) == ("/v1/messages", "Hello world")
    assert explain(backend, body | {"max_tokens": 0})["reply"]["type"] == "error"


@pytest.mark.parametrize(
    ("args", "told"),
    [
        (["{'prompt': 1}"], "not valid JSON"),
        (["@/no/such/file"], "cannot read /no/such/file"),
        (["Hi", "--caller", "ada"], "--caller"),
        (["Hi", "--dialect", "vllm"], "does not answer like vllm"),
        (["--local", "Hi"], "put the request first"),
    ],
)
def test_a_mistake_on_the_command_line_is_named(backend, args, told):
    done = run_command("explain", *args, "--backend", backend.url)
    assert (done.exit_code > 0, done.stdout) == (True, "")
    assert told in done.stderr


def test_the_text_form_has_every_part_and_is_safe_to_print(backend):
    backend.play("a\x1b[2J", "b\x9b7")
    request = json.dumps({"messages": [user("\x07")], "stop": "7", "\x1b[2J": 1})
    done = run_command("explain", request, "--backend", backend.url)
    assert re.findall(r"\x1b\[1m(\w+)", done.stdout) == [
        *("Prompt", "Cache", "Backend", "Raw", "What", "Answer")
    ]
    shown = re.sub(r"\x1b\[[01]m", "", done.stdout)
    assert shown.replace("\n", "").isprintable()
    assert json.loads(re.search(r"POST /generate\n(.*)", shown)[1]) == backend.call.body
    assert re.search(r"-0.500  'b\\x9b7' +'7' trimmed\n", shown)
    assert shown.endswith("Answer (finish_reason stop)\n  a\\x1b[2Jb\\x9b\n")


def test_the_manuals_commands_run(backend):
    manual = (REPOSITORY / "docs/diagnosis.md").read_text().replace("http://tgi:8080", backend.url)
    lines = re.findall(r"^gateway ((?:doctor|explain) .*)", manual, re.MULTILINE)
    assert [run_command(*shlex.split(line)).exit_code for line in lines] == [0, 0, 0]


@pytest.fixture(scope="module")
def redis():
    with run_redis() as redis:
        yield redis


@pytest.fixture(scope="module")
def settings(redis):
    keys = [{"name": "ada", "key": "secret-1"}]
    keys += [{"name": "bob", "key": "secret-2", "requests_per_minute": 1}]
    keys += [{"name": "cy", "key": "secret-3", "tokens_per_minute": 1}]
    options = {"playground": True, "backend_token": "secret-4", "retries": 0, "failover": False}
    return options | {"keys": keys, "redis": redis.url, "redis_timeout": 10}


@pytest.fixture(scope="module")
def running(settings):
    with serve(Tgi(token="secret-4"), headers=KEY, **settings) as served:
        yield served


@pytest.fixture
def playground(running, redis):
    redis.client.flushall()
    return running.fresh()


def post(served, body, headers=KEY):
    """The status, the text, and the record that has the explanation."""
    reply = served.gateway.http.post(EXPLAIN, json=body, headers=headers)
    assert "secret-" not in reply.text and "127.0.0.1" not in reply.text
    if reply.headers["content-type"] == "application/json":
        choices = reply.json().get("choices", [])
        return reply.status_code, "".join(c["message"]["content"] for c in choices), reply.json()
    *chunks, last = map(json.loads, re.findall(r"^data: ({.*)", reply.text, re.MULTILINE))
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    return reply.status_code, text, last


def test_the_key_is_the_one_in_redis_and_the_cache_is_bypassed(
    playground, settings, redis, tmp_path
):
    def stored():
        return [key.decode() for key in redis.client.keys("gateway:[0-9]*")]

    (tmp_path / "same.yaml").write_text(yaml.safe_dump(settings))
    same = ["--config", tmp_path / "same.yaml"]
    key = explain(playground.backend, HI, *same)["cache_key"]
    assert post(playground, HI | {"stream": True})[2]["explanation"]["cache_key"] == key
    assert explain(playground.backend, HI, *same, "--caller", "bob")["cache_key"] != key
    assert playground.chat("Hi").cache == "miss"
    assert eventually(stored) == [key]
    playground.backend.play("Fresh")
    assert explain(playground.backend, HI, *same)["attempts"][0]["cleaned"] == "Fresh"
    assert post(playground, HI)[1] == "Fresh"
    assert playground.chat("Hi").text == "Hello world"
    assert explain(playground.backend, HI, *same, "--cache", "deterministic")["cache_key"] is None


def test_the_kept_parts_are_the_answer_however_the_text_is_split(playground, stream):
    chance = random.Random(5)
    for _ in range(40):
        words = ["a", "b ", "ST", "OP", "STOP", "<|im_start|>", "<|im_end|>", "€", "<|"]
        data = ("x" + "".join(chance.choices(words, k=6))).encode()
        cuts = sorted({0, len(data), *chance.choices(range(len(data)), k=6)})
        playground.backend.play(*(data[a:b] for a, b in pairwise(cuts)))
        body = HI | {"stop": "STOP", "stream": stream, "logprobs": chance.random() < 0.5}
        _, text, last = post(playground, body)
        (attempt,) = last["explanation"]["attempts"]
        assert attempt["cleaned"] == text == playground.post(CHAT, body, {"x-use-cache": "0"}).text
        for token in attempt["tokens"]:
            assert "".join(text for text, _ in token["parts"]) == token["text"]


@pytest.mark.parametrize(
    ("script", "status", "code"),
    [
        ([Token("a", NAN)], 422, "nan_output"),
        ([Fault.RESET], 502, "backend_error"),
        (["a", Fault.ERROR], 200, "backend_error"),
    ],
)
def test_the_route_explains_an_error_under_its_real_status(playground, script, status, code):
    playground.backend.play(*script)
    before = playground.gateway.metric("gateway_errors_total", code=code)
    answered, _, last = post(playground, HI | {"stream": True})
    assert (answered, last["error"]["code"]) == (status, code)
    assert last["explanation"]["calls"][0]["payload"] == playground.backend.calls[0].body
    assert playground.gateway.metric("gateway_errors_total", code=code) == before + 1


def test_the_route_obeys_keys_and_limits(playground):
    assert playground.gateway.http.get("/playground").status_code == 200
    assert post(playground, HI, {})[0] == 401
    assert post(playground, HI | {"n": 2})[0] == 400
    assert playground.backend.calls == []
    for secret in ("secret-2", "secret-3"):
        headers = {"authorization": f"Bearer {secret}"}
        assert post(playground, HI, headers)[0] == 200
        eventually(lambda headers=headers: post(playground, HI, headers)[0] == 429, "a 429", 10)


def test_without_the_setting_there_is_no_playground(engines):
    http = engines.gateway.http
    assert http.get("/playground").status_code == http.post(EXPLAIN, json=HI).status_code == 404
    assert "/playground" not in http.get("/openapi.json").text + engines.gateway.stderr
