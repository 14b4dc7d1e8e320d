"""`gateway check`: start-up's verdict on the settings, with nothing started."""

import socket

import pytest
import yaml

from tests.support.backends.tgi import Tgi
from tests.support.commands import run_command

BACKEND = "http://127.0.0.1:1"


@pytest.fixture
def file(tmp_path):
    def write(**settings):
        (tmp_path / "gateway.yaml").write_text(yaml.safe_dump(settings))
        return tmp_path / "gateway.yaml"

    return write


def test_good_settings_are_summed_up_without_a_call_or_a_secret(file):
    with Tgi() as backend, socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        own = {"backends": [backend.url], "tokenizer": str(backend.model.folder)}
        settings = file(
            models={"a": own, "b": own | {"cache": "off", "backend_token": "secret-1"}},
            redis=f"redis://:secret-2@127.0.0.1:{port}/0",
            api_keys=["${KEY}"],
            port=port,  # taken, as it is while the gateway that is to be replaced still runs
        )
        done = run_command("check", settings, env={"KEY": "secret-3"})
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert (done.exit_code, backend.paths) == (0, [])
    assert done.stdout.splitlines() == [
        "The settings are valid.",
        f"Model: a ({backend.url}), cache all",
        f"Model: b ({backend.url}), cache off",
        f"Store: redis://127.0.0.1:{port}/0",
        "Keys:  1",
    ]


@pytest.mark.parametrize(
    ("wrong", "told"),
    [
        ({"cache_tll": 5}, "did you mean cache_ttl?"),
        ({"tokenizer": "/no/such/folder"}, "tokenizer: "),
        ({"chat_template": "{% if %}"}, "does not parse"),
        ({"redis": "redis://127.0.0.1:port"}, "redis"),
        ({"api_keys": ["${NOT_SET_ANYWHERE}"]}, "NOT_SET_ANYWHERE"),
        ({"fallback": "nobody"}, "fallback"),
    ],
)
def test_what_would_stop_start_up_is_named(file, wrong, told):
    done = run_command("check", file(backends=[BACKEND], **wrong))
    assert (done.exit_code, done.stdout) == (1, "")
    assert told in done.stderr


def test_it_takes_the_flags_and_variables_of_serve(file):
    settings = file(backends=[BACKEND], cache="all")
    assert "cache off" in run_command("check", "--config", settings, "--cache", "off").stdout
    assert "cache off" in run_command("check", settings, env={"GATEWAY_CACHE": "off"}).stdout
    assert run_command("check", "--backend", BACKEND, "--workers", 0).exit_code == 1
    assert run_command("check", settings, "--config", settings).exit_code == 2
