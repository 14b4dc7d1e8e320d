"""The built image, run as its own user on a read-only root."""

import os
import shlex
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from gateway import __version__
from gateway.api.playground.document import document
from gateway.local import DEFAULT_MODEL
from tests.deploy import manual
from tests.support.backends.script import Gate
from tests.support.gateway import REPOSITORY
from tests.support.served import Served
from tests.support.waiting import DEADLINE

pytestmark = pytest.mark.timeout(1200)


def test_it_holds_the_pinned_packages_and_no_others(image):
    listing = "import importlib.metadata as m\nfor d in m.distributions(): print(d.name, d.version)"
    lines = image.run(["python", "-c", listing]).stdout.lower().replace("_", "-").splitlines()
    installed = {line.replace(" ", "==") for line in lines}
    (unpinned,) = installed - {*(REPOSITORY / "requirements.txt").read_text().split()}
    assert unpinned.startswith("generate-gateway==")
    assert len(installed) > 20


def test_buildah_runs_it_as_a_user_who_cannot_change_it(image):
    ask = "import os; print(os.getuid(), os.getgid(), os.access('/opt/gateway/bin', os.W_OK))"
    assert image.run_with_buildah("python", "-c", ask) == "65532 65532 False"
    assert __version__ in image.run_with_buildah(*image.config["Entrypoint"], "--version")


def test_it_has_the_playground_and_not_the_sources(image, tgi, tokenizer):
    assert not (image.root / "src").exists()
    with image.start(
        ["serve", "--backend", tgi.url, "--playground"], mounts=tokenizer
    ) as container:
        assert container.http.get("/playground").content == document()[0]


def test_it_serves_with_nowhere_to_write(image, tgi, tokenizer):
    for place in ("/tmp", "/opt/gateway", "/dev/shm", "/"):
        assert "Read-only" in image.run(["touch", f"{place}/file"]).stderr
    env = {"GATEWAY_BACKEND": tgi.url, "GATEWAY_TOKENIZER": "/tokenizer"}
    with image.start(env=env, mounts=tokenizer, tmp=False) as container:
        container.wait_until_ready()
        assert Path(f"/proc/{container.pid}").stat().st_uid != 0
        assert Served(container, tgi).chat().text == "Hello world"
        assert container.metric("gateway_tokens_total") > 0
        assert image.run(image.health_check, env=container.env).returncode == 0
        assert "Warning" not in container.stderr
    assert image.run(image.health_check, env=container.env).returncode == 1


def test_it_is_healthy_on_every_address_before_its_backend_is_up(image):
    check = shlex.join(image.health_check)
    script = f"gateway serve & for _ in $(seq 300); do {check} && exit; sleep 0.2; done; exit 1"
    env = {"GATEWAY_BACKEND": "http://127.0.0.1:8080"}
    done = image.run(["sh", "-c", script], env=env, options=["--unshare-net"])
    assert done.returncode == 0, done.stderr
    assert "Listening on http://0.0.0.0:8000" in done.stderr


@pytest.mark.parametrize("workers", [1, 2])
def test_as_process_one_it_drains_on_sigterm(image, tgi, tokenizer, workers):
    args = ["serve", "--backend", tgi.url, "--workers", workers]
    with image.start(args, mounts=tokenizer) as container:
        container.wait_until_ready()
        served, gate = Served(container, tgi).fresh(), Gate()
        tgi.play("Hello", gate, " world")
        with served.open_stream() as stream:
            stream.read_text("Hello")
            container.signal(signal.SIGTERM)
            container.wait_for(lambda: not container.is_ready(), "the drain")
            gate.open()
            assert stream.finish().text == "Hello world"
        assert container.process.wait(DEADLINE) == 0


def test_as_process_one_it_obeys_sigterm_while_it_starts(image, tokenizer):
    # Reading a pipe stands for a download that hangs.
    pipe = tokenizer["/tokenizer"] / "config.json"
    os.mkfifo(pipe)
    args = ["serve", "--backend", "http://127.0.0.1:8080", "--tokenizer", "/tokenizer"]

    def writer():
        with suppress(OSError):  # there is no reader yet
            return open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "w")

    with (
        image.start(args, mounts=tokenizer, isolated=True) as container,
        container.wait_for(writer, "the download"),
    ):
        container.signal(signal.SIGTERM)
        assert container.process.wait(DEADLINE) == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    ("args", "advice"), [(["--workers", 2], "TMPDIR"), (["--tokenizer", DEFAULT_MODEL], "HF_HOME")]
)
def test_what_needs_a_writable_folder_says_so(image, tgi, args, advice):
    with image.start(["serve", "--backend", tgi.url, *args], tmp=False) as container:
        assert container.process.wait(120) == 1
        assert advice in container.stderr.splitlines()[-1]
        assert "Traceback" not in container.stderr


def test_the_documented_run_fetches_a_template_into_tmp(image, tgi):
    (run,) = (one for one in manual.commands("deployment.md") if one[:2] == ["docker", "run"])
    args = [word.replace("http://tgi:8080", tgi.url) for word in run[run.index("serve") :]]
    tgi.info = {"model_id": DEFAULT_MODEL, "model_sha": None}
    with image.start(args, tmp="--tmpfs" in run) as container:
        container.wait_until_ready()
        assert Served(container, tgi).chat().status == 200
    assert "You are a helpful AI assistant named SmolLM" in tgi.call.prompt
