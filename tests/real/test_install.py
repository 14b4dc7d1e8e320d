"""The package as a user gets it: installed in a new environment, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from contextlib import closing

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.gateway import REPOSITORY, Gateway, environment
from tests.support.programs import program

QUESTION = {"messages": [{"role": "user", "content": "What is 4*2 ?"}], "temperature": 0}
ANSWER = "4*2 = 8."
PINS = REPOSITORY / "requirements-dev.txt"

pytestmark = pytest.mark.timeout(1200)


def outside():
    """An environment that cannot lead Python or git back to the checkout."""
    return {k: v for k, v in environment().items() if not k.startswith(("PYTHONPATH", "GIT_"))}


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=outside(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, requirement):
    """Installs into the folder's own venv, and returns the command."""
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    pip = [folder / "venv/bin/pip", "install", "--no-compile", "--constraint", PINS]
    run(*pip, requirement, cwd=folder)
    return folder / "venv/bin/gateway"


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)


@pytest.fixture
def source(folder):
    """A git repository of what a commit of the work tree would hold."""
    git = program("git")
    copy = folder / "source"
    listed = run(git, "ls-files", "-z", "-co", "--exclude-standard", cwd=REPOSITORY)
    for name in listed.split("\0"):
        if (REPOSITORY / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, copy / name)
    settings = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Snapshot"]):
        run(git, *settings, *step, cwd=copy)
    return copy


def assert_serves(command, folder):
    with (folder / "stdout").open("wb") as stdout, (folder / "stderr").open("wb") as stderr:
        process = subprocess.Popen(
            [command, "serve", "--local", "--port", "0", "--cache", "off"],
            cwd=folder,
            env=outside(),
            stdout=stdout,
            stderr=stderr,
        )
    with closing(Gateway(process, folder)) as gateway:
        assert gateway.url
        gateway.wait_until_ready()
        assert sdk_answers(gateway.openai) == (ANSWER, ANSWER)
        assert curl_answers(gateway.url, folder) == (ANSWER, ANSWER)


def sdk_answers(client):
    whole = client.chat.completions.create(model="any", **QUESTION)
    stream = client.chat.completions.create(model="any", stream=True, **QUESTION)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    return whole.choices[0].message.content, streamed


def curl_answers(url, folder):
    curl = [program("curl"), "-sS", "--noproxy", "*", f"{url}/v1/chat/completions", "-d"]
    whole = json.loads(run(*curl, json.dumps(QUESTION), cwd=folder))
    lines = run(*curl, json.dumps(QUESTION | {"stream": True}), cwd=folder).splitlines()
    *events, last = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    assert last == "[DONE]"
    deltas = [json.loads(event)["choices"][0]["delta"] for event in events]
    streamed = "".join(delta.get("content") or "" for delta in deltas)
    return whole["choices"][0]["message"]["content"], streamed


@pytest.mark.usefixtures("real_model")
def test_from_a_wheel(source, folder):
    run(sys.executable, "-m", "build", "--outdir", "dist", source, cwd=folder)
    (wheel,) = folder.glob("dist/*.whl")
    shutil.rmtree(source)

    command = [install(folder, wheel), "serve", "--local", "--port", "0"]
    refusal = subprocess.run(command, cwd=folder, env=outside(), capture_output=True, text=True)
    assert refusal.returncode != 0
    (line,) = refusal.stderr.splitlines()
    assert "pip install '.[local]'" in line

    assert_serves(install(folder, f"{wheel}[local]"), folder)


@pytest.mark.usefixtures("real_model")
def test_from_a_git_url(source, folder):
    # The pip that comes with Python 3.11 refuses a URL without a host.
    url = source.as_uri().replace("file://", "git+file://localhost", 1)
    command = install(folder, f"generate-gateway[local] @ {url}")
    shutil.rmtree(source)
    assert_serves(command, folder)


@pytest.mark.parametrize(
    ("file", "extras"), [("requirements.txt", []), ("requirements-dev.txt", ["local"])]
)
def test_the_pins_cover_the_dependencies(file, extras):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    optional = [one for extra in extras for one in project["optional-dependencies"][extra]]
    lines = (REPOSITORY / file).read_text().splitlines()
    pins = dict(line.split()[0].split("==") for line in lines if line[:1].isalnum())
    for wanted in map(Requirement, project["dependencies"] + optional):
        pin = pins.get(canonicalize_name(wanted.name))
        assert pin and pin in wanted.specifier, f"{file} does not fit {wanted}; run scripts/pin"


def test_an_old_python_is_named_before_anything_is_made(source, folder):
    old = folder / "python"
    old.write_text("#!/bin/sh\nexit 1\n")  # what the version check gets from an old one
    old.chmod(0o755)
    env = os.environ | {"PYTHON": str(old)}
    done = subprocess.run([source / "scripts/serve"], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, f"PYTHON={old} is not Python 3.11 or newer.\n")
    assert not (source / ".venv").exists()
