"""Keys, rate limits and CORS."""

import hashlib
import re
from contextlib import ExitStack

import openai
import pytest

from gateway.api.routes import ROUTES
from tests.fleet.replicas import serve_models, several
from tests.support.answers import error_of
from tests.support.backends.script import Fault, Gate
from tests.support.backends.tgi import Tgi
from tests.support.redis import run_redis
from tests.support.served import CHAT, NO_CACHE, Served, user
from tests.support.waiting import eventually

ORIGIN = "https://app.example"
LIMITS = {
    **{name: {"requests_per_minute": 2} for name in ("two", "shared", "down", "frozen", "sdk")},
    **{name: {"tokens_per_minute": 1} for name in ("fresh", "left", "unstarted", "failed")},
    "both": {"requests_per_minute": 60, "tokens_per_minute": 600},
    "quick": {"tokens_per_minute": 600},
}
KEYS = [
    {"name": "plain", "key": "secret-plain"},
    {"name": "hashed", "key_sha256": hashlib.sha256(b"secret-hashed").hexdigest().upper()},
    {"name": "blank", "key_sha256": hashlib.sha256(b"").hexdigest()},
    {"name": "narrow", "key": "secret-narrow", "models": ["alias"]},
    *({"name": name, "key": f"secret-{name}", **limits} for name, limits in LIMITS.items()),
]


def gateway_with_keys(*args):
    listed = {
        "main": ([Tgi(token="backend-token")], {"backend_token": "backend-token"}),
        "other": several(1, aliases=["alias"], fallback="main", retries=0),
    }
    settings = {"keys": KEYS, "cors_origins": [ORIGIN + "/"], "cache": "all"}
    return serve_models(listed, "--api-key", "secret-flag", *args, **settings)


@pytest.fixture(scope="module")
def redis():
    with run_redis() as server:
        yield server


@pytest.fixture(scope="module")
def gateways(redis):
    with ExitStack() as stack:
        shared = ("--redis", redis.url, "--redis-timeout", 1)
        flags = {"memory": (), "redis": shared, "second": shared}
        yield {name: stack.enter_context(gateway_with_keys(*one)) for name, one in flags.items()}


@pytest.fixture
def models(gateways):
    return gateways["memory"]


@pytest.fixture(params=["memory", "redis"])
def counted(gateways, request):
    """With limits counted in the process, and in Redis."""
    return gateways[request.param]["main"]


def bearer(name):
    return {"authorization": f"Bearer secret-{name}"}


def caller(served, name):
    served.forget()
    return Served(served.gateway, served.backend, served.name, bearer(name))


@pytest.mark.parametrize("name", ["plain", "hashed", "flag"])
def test_a_key_works_and_reaches_no_backend_log_or_metric(models, name):
    served = caller(models["main"], name)
    answer = served.chat()
    assert (answer.text, answer.cache) == ("Hello world", "miss")  # no key sees another's entries
    assert not any(name.startswith("x-ratelimit") for name in answer.headers)
    assert served.backend.call.headers["authorization"] == "Bearer backend-token"
    assert re.search(rf"caller=({name}|key-\w+) ", served.gateway.log_line(answer))
    metrics = served.gateway.http.get("/metrics").text
    assert "secret-" not in f"{served.backend.call} {served.gateway.output} {metrics}"


@pytest.mark.parametrize(
    "header",
    [
        *(None, "", "Bearer", "secret-plain", "Basic secret-plain", "Bearer secret-wrong"),
        *("Bearer secret-plai", f"Bearer {KEYS[1]['key_sha256']}", "Bearer é".encode()),
    ],
)
def test_a_missing_or_wrong_key_is_a_401(models, header):
    gateway = models["main"].gateway
    reply = gateway.http.post(CHAT, headers={} if header is None else {"authorization": header})
    assert error_of(reply) == (401, "invalid_api_key")
    assert reply.headers["www-authenticate"] == "Bearer"
    assert "secret-" not in reply.text + gateway.log_line(reply)


@pytest.mark.parametrize(
    ("authorization", "api_key", "name"),
    [
        (None, "secret-plain", "plain"),
        ("Bearer placeholder", "secret-hashed", "hashed"),
        ("Basic cHJveHk6cHc=", "secret-plain", "plain"),
        ("Bearer secret-plain", "placeholder", "plain"),
        ("Bearer secret-plain", "secret-hashed", "plain"),
        ("Bearer placeholder", "secret-wrong", None),
        (None, "", None),
    ],
)
def test_either_header_may_hold_the_key(models, authorization, api_key, name):
    gateway = models["main"].gateway
    headers = {"x-api-key": api_key} | ({"authorization": authorization} if authorization else {})
    reply = gateway.http.get("/v1/models", headers=headers)
    assert reply.status_code == (200 if name else 401)
    assert re.findall(r"caller=(\w+)", gateway.log_line(reply)) == ([name] if name else [])


def test_the_model_list_gives_each_context(models):
    served = models["other"]
    listed = served.gateway.http.get("/v1/models", headers=bearer("narrow")).json()["data"]
    assert [model["max_model_len"] for model in listed] == [served.backend.context] * 2


def test_only_probes_need_no_key(models):
    http = models["main"].gateway.http
    open_to_all = {r.path for r in ROUTES if http.request(r.method, r.path).status_code != 401}
    assert open_to_all == {"/healthz", "/readyz", "/metrics"}


def test_a_key_reaches_only_its_models(models):
    assert caller(models["other"], "narrow").chat().status == 200
    assert caller(models["main"], "narrow").chat().failure == (403, "model_not_allowed")
    http, headers = models["main"].gateway.http, bearer("narrow")
    listed = http.get("/v1/models", headers=headers).json()["data"]
    assert [model["id"] for model in listed] == ["other", "alias"]
    assert "are: other, alias." in http.get("/v1/models/nope", headers=headers).text
    for path in ("/generate", "/models/main/generate", "/tokenize"):
        assert http.post(path, json={"inputs": "Hi"}, headers=headers).status_code == 403
    for path in ("/info", "/tokenizer_info", "/v1/models/main"):
        assert http.get(path, headers=headers).status_code == 403


@pytest.mark.parametrize(("name", "status"), [("plain", 200), ("narrow", 429)])
def test_a_fallback_respects_the_keys_models(models, name, status):
    served = caller(models["other"], name)
    served.backend.play(Fault.OVERLOADED)
    assert served.chat("Fall back").status == status


def test_requests_per_minute(counted):
    served = caller(counted, "two")
    assert [served.chat().status for _ in range(2)] == [200, 200]
    refused = served.chat(stream=True)
    assert refused.failure == (429, "rate_limit_exceeded")
    assert 1 <= int(refused.headers["retry-after"]) <= 30
    assert refused.headers["x-ratelimit-remaining-requests"] == "0"
    assert caller(counted, "plain").chat().status == 200


def test_the_headers_are_openais(counted):
    headers = caller(counted, "both").chat(stream=True).headers
    assert {name: value for name, value in headers.items() if "ratelimit" in name} == {
        "x-ratelimit-limit-requests": "60",
        "x-ratelimit-remaining-requests": "59",
        "x-ratelimit-reset-requests": "1s",
        "x-ratelimit-limit-tokens": "600",
        "x-ratelimit-remaining-tokens": "600",
        "x-ratelimit-reset-tokens": "0s",
    }


def tokens_used(served):
    """Under a limit of one a minute, a token takes a minute to drain. A mistake costs none."""
    reply = served.complete(max_tokens=10**6)
    return round(float(reply.headers["x-ratelimit-reset-tokens"].removesuffix("s")) / 60)


def wait_for_charge(served, tokens):
    assert eventually(lambda: tokens_used(served), "the charge") == tokens
    assert served.chat().failure == (429, "rate_limit_exceeded")


def test_prompt_and_answers_are_charged(counted):
    served = caller(counted, "fresh")
    total = served.chat(n=2).usage["total_tokens"]
    eventually(lambda: tokens_used(served) == total, "the charge")


def test_an_abandoned_stream_is_charged(counted):
    served = caller(counted, "left")
    served.backend.play("Hello", " world", Gate())
    with served.open_stream() as stream:
        stream.read_text("Hello world")
    wait_for_charge(served, len(served.backend.call.prompt_ids) + 2)


def test_a_prompt_that_is_abandoned_before_its_answer_is_charged(counted):
    served = caller(counted, "unstarted")
    served.backend.play(Gate())
    with served.unread_chat():
        eventually(lambda: served.backend.calls)
    wait_for_charge(served, len(served.backend.call.prompt_ids))


def test_a_backends_failure_costs_no_tokens(counted):
    served = caller(counted, "failed")
    served.backend.play(Fault.OVERLOADED)
    assert [served.chat().failure for _ in range(2)] == [(429, "overloaded")] * 2


def test_a_cache_hit_is_charged(counted):
    served = caller(counted, "quick")
    text = "x" * 400
    assert served.chat(text).cache == "miss"
    eventually(lambda: served.chat(text).headers.get("x-cache") == "hit", "a hit")
    eventually(lambda: served.complete(max_tokens=10**6).status == 429, "the second charge")
    assert len(served.backend.calls) == 1


def test_two_gateways_share_a_limit(gateways):
    first, second = (caller(gateways[name]["main"], "shared") for name in ("redis", "second"))
    assert [one.chat().status for one in (first, second, first, second)] == [200, 200, 429, 429]


@pytest.mark.parametrize(
    ("name", "fail", "recover"), [("down", "kill", "start"), ("frozen", "freeze", "thaw")]
)
def test_without_redis_each_process_counts_on(gateways, redis, name, fail, recover):
    first, second = (caller(gateways[one]["main"], name) for one in ("redis", "second"))
    assert first.chat().status == 200
    getattr(redis, fail)()
    try:
        assert [first.chat().status for _ in range(2)] == [200, 429]
        assert [second.chat(headers=NO_CACHE).status for _ in range(3)] == [200, 200, 429]
    finally:
        getattr(redis, recover)()
    for one in (first, second):
        one.gateway.wait_for(lambda g=one.gateway: g.metric("gateway_redis_up"), "Redis")


def test_the_sdk_raises_its_own_errors(models):
    client = models["main"].gateway.openai
    request = {"model": "main", "messages": [user("Hi")]}
    with pytest.raises(openai.AuthenticationError):
        client.chat.completions.create(**request)
    with pytest.raises(openai.RateLimitError):
        for _ in range(3):
            client.with_options(api_key="secret-sdk").chat.completions.create(**request)


@pytest.mark.parametrize(("origin", "allowed"), [(ORIGIN, ORIGIN), ("https://else.example", None)])
def test_cors(models, origin, allowed):
    served = caller(models["main"], "plain")
    asking = {
        "origin": origin,
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization, x-stainless-os",
    }
    preflight = served.gateway.http.options(CHAT, headers=asking)
    assert preflight.status_code == (200 if allowed else 400)
    assert "authorization" in preflight.headers["access-control-allow-headers"]
    refused = served.gateway.http.post(CHAT, headers={"origin": origin})
    streamed = served.chat(stream=True, headers={"origin": origin})
    for reply in (preflight, refused, streamed):
        assert reply.headers.get("access-control-allow-origin") == allowed
    if allowed:
        assert "x-ratelimit-reset-tokens" in streamed.headers["access-control-expose-headers"]
