"""GET /status and `gateway status`."""

import json
from contextlib import ExitStack

import pytest

from tests.fleet.editing import ADMIN, bearer
from tests.fleet.replicas import serve_models, several
from tests.fleet.test_processes import wait_until_all_serve
from tests.fleet.test_swapping import running
from tests.support.answers import error_of
from tests.support.commands import run_command
from tests.support.redis import free_port, run_redis


@pytest.fixture(scope="module")
def redis():
    with run_redis() as server:
        yield server


@pytest.fixture(scope="module")
def served(redis):
    keys = [ADMIN, {"name": "team", "key": "team"}]
    models = {"model": several(2, replica_concurrency=50)}
    with serve_models(models, workers=2, keys=keys, redis=redis.url) as running:
        served = running["model"]
        served.headers = bearer("team")
        wait_until_all_serve(served.gateway, 2)
        yield served


def status_of(served):
    return served.gateway.http.get("/status", headers=bearer(ADMIN["key"])).json()


def healths(served):
    return [replica["health"] for replica in status_of(served)["models"][0]["replicas"]]


def test_it_needs_an_admin_key(served):
    http = served.gateway.http
    assert error_of(http.get("/status")) == (401, "invalid_api_key")
    assert error_of(http.get("/status", headers=bearer("team"))) == (403, "admin_required")
    refused = run_command("status", served.gateway.url, "--api-key", "team")
    assert refused.exit_code == 1 and "admin: true" in refused.stderr


async def test_a_gateway_without_keys_shows_nothing():
    async with running(backend=f"127.0.0.1:{free_port()}") as app:
        assert (await app.client.get("/status")).status_code == 403


def test_load_is_summed_over_the_workers(served):
    served.gateway.wait_for(lambda: healths(served) == ["healthy"] * 2, "both replicas")
    gate = served.hold("Hello")
    with ExitStack() as stack:
        streams = [stack.enter_context(served.open_stream(str(number))) for number in range(12)]
        status = status_of(served)
        gate.open()
        assert {stream.finish().text for stream in streams} == {"Hellodone"}
    (model,) = status["models"]
    assert status["workers"] == {"wanted": 2, "answering": 2}
    queue = {"in_flight": 12, "queued": 0, "places_in_use": 12, "waiting_for_place": 0}
    assert model["queue"] == queue | {"places": 200}
    loads = {replica["address"]: replica["load"] for replica in model["replicas"]}
    assert loads == {replica.url: len(replica.calls) for replica in served.replicas}
    assert model["replicas"][0]["engine"].startswith("tgi 3.")
    assert (status["redis"]["up"], status["last_reload"]) == (True, None)


def test_it_says_which_replica_is_down_and_remembers_why(served, redis, tmp_path):
    gateway, broken = served.gateway, served.replicas[1]
    broken.stop()
    redis.kill()
    gateway.wait_for(lambda: healths(served) == ["healthy", "down"], "the fault")
    gateway.wait_for(lambda: not status_of(served)["redis"]["up"], "Redis to be missed")
    text = run_command("status", gateway.url, env={"GATEWAY_ADMIN_KEY": ADMIN["key"]}).stdout
    assert f"{broken.url}  down, tgi" in text and f"{redis.url}, down" in text
    broken.start()
    gateway.wait_for(lambda: healths(served) == ["healthy"] * 2, "its return")
    own = {"port": gateway.http.base_url.port, "keys": [ADMIN]}
    (tmp_path / "gateway.yaml").write_text(json.dumps(own))
    status = json.loads(
        run_command("status", "--json", "--config", tmp_path / "gateway.yaml").stdout
    )
    assert "reached" in status["models"][0]["replicas"][1]["last_fault"]["message"]


def test_the_command_says_what_it_lacks(served):
    nobody = f"127.0.0.1:{free_port()}"
    assert "with --api-key" in run_command("status", nobody).stderr
    assert "cannot reach" in run_command("status", nobody, "--api-key", "k").stderr
    assert "like a gateway" in run_command("status", served.backend.url, "--api-key", "k").stderr
