"""What is cached and under which key, in memory and in a real Redis alike."""

import json
import uuid
from contextlib import ExitStack

import pytest

from tests.support.backends.script import NAN, Fault, Gate, Token
from tests.support.backends.tgi import Tgi
from tests.support.redis import run_redis
from tests.support.served import CHAT, COMPLETIONS, PLAIN, serve_many, user
from tests.support.waiting import eventually

KEYS = ["first-key", "second-key"]
JSON_OBJECT = {"type": "json_object"}


@pytest.fixture(scope="module", params=["memory", "redis"])
def fleet(request):
    models = {
        "all": (Tgi(), {"cache": "all"}),
        "other": (Tgi(), {"cache": "all"}),
        "deterministic": (Tgi(), {"cache": "deterministic"}),
        "off": Tgi(),
        "brief": (Tgi(), {"cache": "all", "cache_ttl": 0.2}),
    }
    settings = PLAIN | {"api_keys": KEYS, "cache_entry_bytes": 20_000}
    with ExitStack() as stack:
        if request.param == "redis":
            settings |= {"redis": stack.enter_context(run_redis()).url, "redis_timeout": 10}
        yield stack.enter_context(serve_many(models, headers=bearer(KEYS[0]), **settings))


@pytest.fixture
def served(fleet):
    return fleet["all"]


@pytest.fixture
def text():
    """A prompt that nothing has cached."""
    return uuid.uuid4().hex


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def object_of(*names, **extra):
    schema = {"type": "object", "properties": {name: {} for name in names}, **extra}
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize("replay_as_stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields"),
    [("chat", {"logprobs": True, "top_logprobs": 2}), ("complete", {"logprobs": 2})],
)
def test_a_hit_repeats_the_answer_in_either_form(
    served, text, stream, replay_as_stream, route, fields
):
    served.backend.play_each([Token("a", -1.0), b"\xe2\x82", b"\xac", "b#", "#"], [*"cdefgh"])
    fields = fields | {"n": 2, "stop": "##", "max_tokens": 5}
    miss = getattr(served, route)(text, stream=stream, **fields)
    hit = getattr(served, route)(text, stream=replay_as_stream, **fields)
    assert (miss.cache, hit.cache, len(served.backend.calls)) == ("miss", "hit", 2)
    assert (hit.choices, hit.usage) == (miss.choices, miss.usage)
    assert hit.records[0]["id"] != miss.records[0]["id"]


def test_a_hit_still_names_what_was_ignored(served, text):
    answers = [served.chat(text, presence_penalty=1) for _ in range(2)]
    assert [(a.cache, a.headers["x-gateway-ignored"]) for a in answers] == [
        ("miss", "presence_penalty"),
        ("hit", "presence_penalty"),
    ]


def test_any_difference_in_the_payload_is_another_entry(served, text):
    served.backend.play("{}")
    variants = [
        *({}, {"seed": 1}, {"seed": 2}, {"stop": "x"}, {"stop": ["x", "y"]}, {"top_k": 5}),
        *({"temperature": 0.5}, {"max_tokens": 9}, {"logprobs": True}, {"user": "a"}),
        *({"unheard_of": 1}, {"unheard_of": "1"}, {"unheard_of": True}, {"unheard_of": [1, 2]}),
        *({"unheard_of": [2, 1]}, {"chat_template_kwargs": {"unused": 1}}, {"tool_choice": "none"}),
        {"response_format": JSON_OBJECT},
        {"response_format": object_of("why", "answer")},
        {"response_format": object_of("answer", "why")},
        {"response_format": object_of("answer", "why", default=None)},
    ]
    for expected in ("miss", "hit"):
        assert [served.chat(text, **fields).cache for fields in variants] == [expected] * len(
            variants
        )


def test_spacing_order_and_nulls_do_not_matter(served, text):
    served.chat(text, seed=1, extra={"a": 1, "b": 2})
    message = {"name": None, "content": text, "role": "user"}
    body = {
        "extra": {"b": 2, "a": 1},
        "stop": None,
        "seed": 1,
        "messages": [message],
        "model": "all",
    }
    reply = served.gateway.http.post(
        CHAT, content=json.dumps(body, indent=3), headers=served.headers
    )
    assert reply.headers["x-cache"] == "hit"


def test_route_model_and_caller_are_in_the_key(fleet, served, text):
    body = {"model": "all", "messages": [user(text)], "prompt": text}
    assert served.post(CHAT, body).cache == "miss"
    assert served.post(COMPLETIONS, body).cache == "miss"
    assert served.post(CHAT, body | {"model": fleet["other"].name}).cache == "miss"
    assert served.post(CHAT, body, bearer(KEYS[1])).cache == "miss"
    assert served.post(CHAT, body, {"x-request-id": "other"}).cache == "hit"


@pytest.mark.parametrize(
    "header",
    [
        {"x-use-cache": "0"},
        {"x-use-cache": "False"},
        {"cache-control": "no-store"},
        {"cache-control": "max-age=0, No-Store"},
    ],
    ids=str,
)
def test_a_bypass_neither_reads_nor_writes(served, text, header):
    served.backend.play_each(["one"], ["two"], ["three"])
    answers = [served.chat(text, headers=headers) for headers in (header, {}, header, {})]
    assert [(answer.cache, answer.text) for answer in answers] == [
        ("bypass", "one"),
        ("miss", "two"),
        ("bypass", "three"),
        ("hit", "two"),
    ]


def test_no_cache_fetches_afresh_and_stores(served, text):
    served.backend.play_each(["old"], ["new"])
    served.chat(text)
    fresh = served.chat(text, headers={"cache-control": "no-cache"})
    assert fresh.text == "new" and fresh.cache != "hit"
    assert (served.chat(text).text, len(served.backend.calls)) == ("new", 2)


@pytest.mark.parametrize(
    ("policy", "fields", "results"),
    [
        ("deterministic", {}, ["bypass", "bypass"]),
        ("deterministic", {"temperature": 0}, ["miss", "hit"]),
        ("deterministic", {"seed": 0}, ["miss", "hit"]),
        ("off", {"temperature": 0}, ["bypass", "bypass"]),
    ],
)
def test_policies(fleet, text, policy, fields, results):
    served = fleet[policy]
    assert [served.chat(text, **fields).cache for _ in results] == results


@pytest.mark.parametrize(
    ("script", "fields"),
    [
        ([Fault.ERROR], {}),
        (["half", Fault.CLOSE], {}),
        ([], {}),
        (["a", Token("b", NAN)], {}),
        (["prose"], {"response_format": JSON_OBJECT}),
        (["{", " "], {"response_format": JSON_OBJECT, "max_tokens": 2}),
        (["x" * 30_000], {}),
    ],
    ids=["error", "cut", "empty", "nan", "bad format", "unfinished json", "too large"],
)
def test_what_is_not_stored(served, text, stream, script, fields):
    served.backend.play(*script)
    served.chat(text, stream=stream, **fields)
    served.fresh().backend.play("{}")
    again = served.chat(text, **fields)
    assert (again.cache, again.text) == ("miss", "{}")


def test_an_abandoned_answer_is_not_stored(served, text):
    served.backend.play_each(["half", Gate()], ["whole"])
    with served.open_stream(text) as reply:
        reply.read_text("half")
    served.backend.call.wait_for_hang_up()
    assert served.chat(text).text == "whole"


def test_entries_expire(fleet, text):
    served = fleet["brief"]
    served.backend.play_each(["old"], ["new"])
    assert served.chat(text).text == "old"
    eventually(lambda: served.chat(text).text == "new")
