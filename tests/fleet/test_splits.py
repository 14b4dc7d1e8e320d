"""A split through the routes, and a new `cache_version`."""

import pytest

from tests.fleet.editing import bearer
from tests.fleet.test_swapping import running
from tests.support.backends.script import Fault
from tests.support.backends.tgi import Tgi

KEYS = [{"name": "all", "key": "none"}, {"name": "app", "key": "app", "models": ["chat"]}]


@pytest.fixture(scope="module")
def backends():
    with Tgi(context=4096) as one, Tgi(context=2048) as two:
        yield one, two


@pytest.fixture
def config(backends):
    for backend, text in zip(backends, ("one", "two"), strict=True):
        backend.reset()
        backend.play(text)

    def config(v1=60, v2=40, **split):
        models = {
            "chat": {"split": {"v1": v1, "v2": v2}, "alias": "gpt", **split},
            "v1": {"backend": backends[0].url},
            "v2": {"backend": backends[1].url},
        }
        return {"models": models, "keys": KEYS, "retries": 0}

    return config


async def answers(app, model="chat", key="app"):
    """Who answered each of some conversations, and what."""
    replies = [(await app.chat(str(number), model, key)).json() for number in range(12)]
    return [(one["model"], one["choices"][0]["message"]["content"]) for one in replies]


async def test_the_reply_names_the_side_and_a_roll_back_serves_none_of_its_answers(config):
    async with running(**config()) as app:
        first = await answers(app)
        assert set(first) == {("v1", "one"), ("v2", "two")}
        assert await answers(app, "gpt") == await answers(app) == first
        hit = await app.chat("0", "chat", "app")
        assert (hit.headers["x-cache"], hit.headers["x-gateway-side"]) == ("hit", first[0][0])
        raw = await app.client.post("/generate", json={"inputs": "Hi"}, headers=bearer("app"))
        assert (raw.headers["x-gateway-side"], raw.json()["generated_text"]) in first
        await app.apply(**config(v2=0))
        assert set(await answers(app)) == {("v1", "one")}


async def test_a_key_for_the_split_sees_only_the_split(config):
    async with running(**config()) as app:
        app.client.headers.update(bearer("app"))
        listed = (await app.client.get("/v1/models")).json()["data"]
        assert [(one["id"], one["max_model_len"]) for one in listed] == [
            ("chat", 2048),
            ("gpt", 2048),
        ]
        assert (await app.client.get("/v1/models/gpt")).json() == listed[1]
        assert (await app.chat(model="v2", key="app")).status_code == 403
        assert "are: chat, gpt." in (await app.chat(model="v3", key="app")).text
        assert (await app.client.get("/info")).json()["max_total_tokens"] == 4096
        tokens = await app.client.post("/tokenize", json={"model": "chat", "prompt": "Hi"})
        assert tokens.json()["max_model_len"] == 4096


@pytest.mark.parametrize("holder", ["chat", "v2"])
async def test_a_failing_canary_falls_back_to_the_other_side(config, backends, holder):
    backends[1].play(Fault.OVERLOADED)
    settings = config()
    settings["models"][holder]["fallback"] = "v1"
    async with running(**settings) as app:
        assert set(await answers(app)) == {("v1", "one")} and backends[1].calls


async def test_a_fallback_may_be_a_split(config):
    with Tgi() as busy:
        busy.play(Fault.OVERLOADED)
        settings = config()
        settings["models"]["big"] = {"backend": busy.url, "fallback": "chat"}
        async with running(**settings) as app:
            assert await answers(app, "big", "none") == await answers(app)


async def test_a_new_cache_version_misses_and_the_old_one_still_hits(backends):
    results = []
    async with running(backend=backends[0].url) as app:
        for version in (None, "2", "2", "3", None):
            await app.apply(backend=backends[0].url, cache_version=version)
            results.append((await app.chat()).headers["x-cache"])
    assert results == ["miss", "miss", "hit", "miss", "hit"]
