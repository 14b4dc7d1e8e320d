"""Starting the command: discovery, settings as people type them, and the first message."""

import json
import re
import shutil
import subprocess

import pytest

from tests.support.answers import error_of
from tests.support.backends.llamacpp import LlamaCpp
from tests.support.backends.script import Token
from tests.support.backends.tgi import Tgi
from tests.support.gateway import COMMAND, environment, run_gateway
from tests.support.model import chatml, tiny_model
from tests.support.served import OFFLINE, PLAIN, Served, serve, serve_many
from tests.support.waiting import DEADLINE, eventually

TYPED_URLS = {"slash": "{}/", "route": "{}/generate", "v1": "{}/v1/"}


@pytest.fixture(scope="module")
def fleet():
    models = {name: Tgi() for name in [*TYPED_URLS, "no-scheme"]}
    typed = {name: form.format(models[name].url) for name, form in TYPED_URLS.items()}
    typed["no-scheme"] = models["no-scheme"].url.removeprefix("http://")
    models = {name: (models[name], {"backends": [url]}) for name, url in typed.items()}
    models |= {
        "tgi-token": (Tgi(token="sesame"), {"backend_token": "sesame"}),
        "llamacpp-token": (LlamaCpp(token="sesame"), {"backend_token": "sesame"}),
        "named-dialect": (LlamaCpp(), {"dialect": "llama.cpp"}),
        "lenient": (Tgi(), {"on_empty": "allow", "end_markers": ["<END>"], "aliases": ["gpt-4o"]}),
        "tuned": (Tgi(), {"defaults": {"temperature": 0.5, "max_tokens": 1}, "context_length": 50}),
    }
    with serve_many(models, **PLAIN) as fleet:
        yield fleet


@pytest.mark.parametrize(
    "name", [*TYPED_URLS, "no-scheme", "tgi-token", "llamacpp-token", "named-dialect"]
)
def test_a_backend_is_reached_as_it_was_typed(fleet, name):
    assert fleet[name].chat().text == "Hello world"


def test_a_refused_backend_token_is_not_the_callers_fault(fleet):
    served = fleet["tgi-token"]
    served.backend.token = "rotated"
    answer = served.chat()
    served.backend.token = "sesame"
    assert answer.status in (502, 503)
    assert "sesame" not in answer.error["message"] + fleet.gateway.output


def test_empty_answers_can_be_allowed(fleet, stream):
    served = fleet["lenient"]
    served.backend.play()
    assert served.chat(stream=stream).outcome == ("", "stop")


def test_end_markers_from_the_settings(fleet, stream):
    served = fleet["lenient"]
    served.backend.play("a<E", Token("ND>"), "b")
    assert served.chat(stream=stream).outcome == ("a", "stop")


def test_defaults_and_context_from_the_settings(fleet):
    served = fleet["tuned"]
    assert served.chat().outcome == ("Hello", "length")
    assert served.chat(temperature=1, max_tokens=5).outcome == ("Hello world", "stop")
    assert [call.sampling["temperature"] for call in served.backend.calls] == [0.5, 1]
    assert served.complete(" la" * 60).failure == (400, "context_length_exceeded")


def test_with_several_models_names_and_aliases_decide(fleet):
    served = fleet["lenient"]
    assert served.chat(model="gpt-4o").records[0]["model"] == "lenient"
    assert len(served.backend.calls) == 1
    unknown = served.chat(model="gpt-5")
    assert unknown.failure == (404, "model_not_found")
    assert "lenient" in unknown.error["message"] and "tuned" in unknown.error["message"]
    assert error_of(fleet.gateway.http.get("/v1/models/gpt-5")) == (404, "model_not_found")


@pytest.mark.parametrize(("engine", "name"), [(Tgi, "acme/tiny"), (LlamaCpp, "tiny")])
def test_the_gateway_starts_before_its_backend_and_says_how_to_ask(engine, name):
    backend = Tgi(info={"model_id": name}) if engine is Tgi else LlamaCpp()
    args = ("--backend", backend.url, "--tokenizer", tiny_model().folder, "--health-interval", 0.1)
    with backend:
        backend.stop()
        with run_gateway(*args, env=OFFLINE, ready=False) as gateway:
            served = Served(gateway, backend)
            assert gateway.url.startswith("http://127.0.0.1:")
            assert gateway.http.get("/healthz").status_code == 200
            assert gateway.http.get("/readyz").status_code == 503
            assert served.chat().failure == (503, "backend_unavailable")
            backend.start()
            gateway.wait_until_ready()
            assert served.chat().text == "Hello world"
            assert backend.call.prompt == chatml(("user", "Hi"))
            check_first_message(gateway, name, backend.dialect)


def check_first_message(gateway, name, dialect):
    curl = re.compile(r"curl (?:.*\\\n)*.*\n")
    command = gateway.wait_for(lambda: curl.search(gateway.stderr), "the curl line")[0]
    message = gateway.stderr.lower()
    assert name in message and dialect in message.replace(".", "")
    assert "cache" in message and "memory" in message and "repeat" in message
    if shutil.which("curl"):
        env = environment({"no_proxy": "*"})
        pasted = subprocess.run(command, shell=True, capture_output=True, timeout=DEADLINE, env=env)
        assert json.loads(pasted.stdout)["choices"][0]["message"]["content"] == "Hello world"


def test_a_backend_that_is_still_loading_is_waited_for():
    with LlamaCpp() as backend:
        backend.loading = True
        args = ("--backend", backend.url, "--health-interval", 0.1)
        with run_gateway(*args, env=OFFLINE, ready=False) as gateway:
            eventually(lambda: len(backend.paths) > 3)
            assert not gateway.is_ready()
            backend.loading = False
            gateway.wait_until_ready()


def test_flags_beat_variables_which_beat_a_file_from_windows(tmp_path):
    lines = ["name: from-file", "cache: off", "max_n: 1", "api_keys: ${SECRET}", ""]
    (tmp_path / "gateway.yaml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    env = {"SECRET": "sesame", "GATEWAY_NAME": "from-variable", "GATEWAY_MAX_N": 2}
    # Kubernetes injects these for a Service named `gateway`.
    env |= {"GATEWAY_PORT": "tcp://127.0.0.1:80", "GATEWAY_SERVICE_HOST": "127.0.0.1"}
    args = ("--config", tmp_path / "gateway.yaml", "--name", "from-flag")
    with serve(Tgi(), *args, env=env, headers={"authorization": "Bearer sesame"}) as served:
        answer = served.chat(n=2)
        assert (answer.records[0]["model"], answer.cache) == ("from-flag", "bypass")
        assert served.chat(headers={"authorization": "Bearer other"}).status == 401


@pytest.mark.parametrize(
    ("args", "advice"),
    [([], "--backend"), (["--backend", "127.0.0.1:1", "--cache", "some"], "deterministic")],
)
def test_a_wrong_command_says_what_to_change(args, advice):
    command = [*COMMAND, "serve", "--port", "0", *args]
    ended = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=120)
    assert ended.returncode != 0
    assert advice in ended.stderr and "Traceback" not in ended.stderr
