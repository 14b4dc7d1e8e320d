"""A bad request gets a 4xx that names the field, and never reaches the backend."""

import json
from contextlib import suppress

import pytest

from tests.support.answers import error_of
from tests.support.backends.tgi import Tgi
from tests.support.served import CHAT, COMPLETIONS, PLAIN, serve, user

MIB = 1024 * 1024
GOOD = json.dumps({"messages": [user("Hi")]}, indent=1).encode()
ODD_VALUES = [True, -1, 0, 1.5, 2**70, 1e308, "", "x", "\x00", [], [None], [[]], [{}], {}, {"a": 1}]
FIELDS = [
    *("model", "stream", "stream_options", "n", "stop", "seed", "max_tokens", "temperature"),
    *("top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("logit_bias", "logprobs", "top_logprobs", "response_format", "max_completion_tokens"),
    *("messages", "chat_template_kwargs", "continue_final_message", "add_generation_prompt"),
    *("prompt", "echo", "suffix", "best_of", "tools", "tool_choice", "user"),
]
TIGHT = {
    "max_body_bytes": 1000,
    "max_json_depth": 8,
    "max_n": 2,
    "max_choices": 4,
    "max_stops": 2,
    "max_stop_length": 3,
    "upload_timeout": 1,
}


@pytest.fixture(scope="module")
def running():
    with serve(Tgi(), **PLAIN) as served:
        yield served


@pytest.fixture
def served(running):
    return running.fresh()


@pytest.fixture(scope="module")
def tight():
    with serve(Tgi(), **PLAIN | TIGHT) as served:
        yield served


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b'"text"',
        b"messages=hi",
        GOOD + b"x",
        GOOD.replace(b"Hi", b"\xff\xfe"),
        GOOD.replace(b"Hi", rb"\ud800"),
        GOOD.replace(b'"Hi"', b"NaN"),
        GOOD.decode().encode("utf-16")[:-1],
        b"[" * 100_000,
        b'{"messages":' + b"[" * 100_000 + b"]" * 100_000 + b"}",
    ],
    ids=lambda body: repr(body[:12] + body[-24:]),
)
def test_a_body_that_is_not_a_json_object(served, body):
    for path in (CHAT, COMPLETIONS):
        assert error_of(served.gateway.http.post(path, content=body)) == (400, "invalid_request")


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (GOOD, {}),
        (GOOD, {"content-type": "application/x-www-form-urlencoded"}),
        (GOOD, {"content-type": "text/plain;charset=UTF-8"}),
        (b"\xef\xbb\xbf" + GOOD, {}),
        (GOOD.decode().encode("utf-16"), {}),
        (GOOD.replace(b"\n", b"\r\n") + b"\r\n", {}),
        ([GOOD[:5], GOOD[5:]], {}),
    ],
    ids=["no type", "curl's type", "fetch's type", "bom", "utf-16", "crlf", "chunked"],
)
def test_untidy_bodies_work(served, body, headers):
    reply = served.gateway.http.post(CHAT, content=body, headers=headers)
    assert reply.json()["choices"][0]["message"]["content"] == "Hello world"


BAD_ANYWHERE = {
    "model": [5],
    "temperature": ["hot", -0.1, 2.1, True],
    "top_p": [-0.1, 1.1, []],
    "top_k": [1.5, -2],
    "min_p": [2],
    "repetition_penalty": [0],
    "frequency_penalty": [3],
    "presence_penalty": [-3],
    "seed": ["x", 1.5, 2**70],
    "n": [0, -1, 129, "two"],
    "max_tokens": [-1, 1.5, "many"],
    "stop": [5, [5], [""], [None], [*map(str, range(65))], "x" * 1025],
    "stream": ["maybe", []],
    "stream_options": ["usage"],
    "logit_bias": [[1], {"cat": 1}, {"1": 101}],
    "response_format": ["json", {}],
}
BAD_IN_CHAT = {
    "messages": [
        *(None, [], "Hi", ["Hi"], [{}], [{"content": "Hi"}], [{"role": "wizard", "content": "Hi"}]),
        *([user(5)], [user([5])], [user([{"type": "text"}])], [user({"text": "Hi"})]),
    ],
    "max_tokens": [0],
    "max_completion_tokens": [0],
    "logprobs": ["please"],
    "top_logprobs": [2, 21, -1],
    "chat_template_kwargs": [[], {"messages": []}],
}
BAD_IN_COMPLETIONS = {
    "prompt": [None, "", [], 5, [[]], ["a", 5], [1.5], [True], {"text": "Hi"}, ["a"] * 2049],
    "logprobs": [-1, 21, "one"],
    "echo": ["twice"],
    "suffix": ["the end"],
    "best_of": [3],
}


@pytest.mark.parametrize(
    ("route", "name", "values"),
    [
        pytest.param(route, name, values, id=f"{route}-{name}")
        for route, own in (("chat", BAD_IN_CHAT), ("complete", BAD_IN_COMPLETIONS))
        for name, values in [*BAD_ANYWHERE.items(), *own.items()]
    ],
)
def test_a_bad_field_is_named(served, route, name, values):
    for value in values:
        answer = getattr(served, route)(**{name: value})
        assert answer.status == 400 and answer.blames(name), (value, answer)
    assert served.backend.calls == []


@pytest.mark.parametrize("name", FIELDS)
def test_no_value_causes_a_500(served, name):
    for path, body in ((CHAT, {"messages": [user("Hi")]}), (COMPLETIONS, {"prompt": "Hi"})):
        for value in ODD_VALUES:
            reply = served.gateway.http.post(path, json=body | {name: value})
            assert reply.status_code == 200 or error_of(reply)[0] == 400, (path, value, reply.text)


@pytest.mark.parametrize("name", ["role", "content", "name", "tool_calls", "tool_call_id"])
def test_no_value_in_a_message_causes_a_500(served, name):
    for value in ODD_VALUES:
        answer = served.chat(
            messages=[{"role": "assistant", "content": "a", name: value}, user("b")]
        )
        assert answer.status in (200, 400), (value, answer)


def test_an_error_does_not_repeat_a_huge_value(served):
    for fields in ({"temperature": "x" * MIB}, {"response_format": {"type": "x" * MIB}}):
        assert len(json.dumps(served.chat(**fields).error)) < 2000


def test_requests_at_the_default_limits_are_served(served):
    assert len(served.chat(n=128).choices) == 128
    assert served.chat(stop=[f"{index:x<1024}" for index in range(64)]).text == "Hello world"
    assert served.chat(extra=nested(127)).status == 200
    assert served.chat(extra=nested(128)).status == 400
    assert served.chat(extra="x" * (16 * MIB - 200)).status == 200
    assert served.complete(["a"] * 17, n=128).status == 400


@pytest.mark.parametrize("item", ["", [], {}, "\\"])
def test_a_body_of_very_many_items_is_refused(served, item):
    assert served.chat(extra=[item] * 199_900).status == 200
    refused = served.chat(extra=[item] * 200_000)
    assert refused.failure == (400, "invalid_request")
    assert "200000 strings, lists and objects" in refused.error["message"]


def test_a_body_of_millions_of_numbers_is_refused(served):
    assert served.chat(extra=[1] * 1_999_900).status == 200
    refused = served.complete([1] * 2_000_100)
    assert refused.failure == (400, "invalid_request")
    assert "2000000 token ids" in refused.error["message"]


def test_the_text_in_strings_holds_no_items(served):
    assert served.chat(extra=['[{"\\"' * 300_000, "\\", "[" * 300_000]).status == 200
    assert served.chat(extra="1," * 2_100_000).status == 200


def test_an_oversized_body_is_refused_before_it_is_sent(served):
    with served.gateway.connect() as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nhost: test\r\ncontent-length: {16 * MIB + 1}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    ("allowed", "refused"),
    [
        ({"n": 2}, {"n": 3}),
        ({"prompt": ["a", "b"], "n": 2}, {"prompt": ["a", "b", "c"], "n": 2}),
        ({"stop": ["x", "y"]}, {"stop": ["x", "y", "z"]}),
        ({"stop": "€€€"}, {"stop": "xxxx"}),
        ({"extra": nested(7)}, {"extra": nested(8)}),
        ({"prompt": "[" * 50}, {"extra": {"a": {"b": nested(6)}}}),
    ],
)
def test_each_limit_is_a_setting(tight, allowed, refused):
    assert tight.complete(**allowed).status == 200
    assert tight.complete(**refused).failure == (400, "invalid_request")


def test_the_body_limit_holds_without_a_content_length(tight):
    for content in (GOOD + b" " * 1000, [GOOD, b" " * 1000]):
        assert error_of(tight.gateway.http.post(CHAT, content=content)) == (
            413,
            "request_too_large",
        )


def test_a_stalled_upload_is_a_408(tight):
    with tight.gateway.connect() as connection:
        connection.sendall(
            f"POST {CHAT} HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\n{{".encode()
        )
        reply = b""
        while b"request_timeout" not in reply and (more := connection.recv(4096)):
            reply += more
    assert reply.startswith(b"HTTP/1.1 408") and b"request_timeout" in reply


def test_stalled_headers_lose_their_connection(tight):
    with tight.gateway.connect() as connection, suppress(ConnectionResetError):
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nhost:".encode())
        assert connection.recv(4096)[:12] in (b"", b"HTTP/1.1 408")


def test_a_client_that_leaves_mid_upload_is_no_error(served):
    with served.gateway.connect() as connection:
        connection.sendall(
            f"POST {CHAT} HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\n{{".encode()
        )
    served.gateway.log_line(served.chat())
    assert "Traceback" not in served.gateway.output
    assert served.gateway.metric("gateway_requests_total", status=500) == 0
