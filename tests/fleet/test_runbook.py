"""Every command of docs/runbook.md, in its order, on one running gateway."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest

from tests.fleet.editing import Edited
from tests.support.backends.script import Fault
from tests.support.backends.tgi import Tgi
from tests.support.gateway import REPOSITORY, Gateway, environment
from tests.support.programs import program
from tests.support.redis import free_port, run_redis
from tests.support.served import OFFLINE
from tests.support.waiting import DEADLINE

PAGE = (REPOSITORY / "docs/runbook.md").read_text()


class Reader:
    """Types the page's blocks into a shell, with the test's ports in place of the page's."""

    def __init__(self, folder, ports):
        self.folder, self._ports = folder, ports
        self.blocks = re.findall(r"(?ms)^```sh\n(.*?)^```", PAGE)
        (folder / "bin").mkdir()
        for name in ("curl", "jq"):
            (folder / "bin" / name).symlink_to(program(name))
        (folder / "bin/gateway").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m gateway "$@"\n')
        (folder / "bin/gateway").chmod(0o755)
        own = {"PATH": f"{folder}/bin:{os.environ['PATH']}", "PYTHONPATH": REPOSITORY}
        self._env = environment(OFFLINE | own | {"GATEWAY_PORT": ports["8000"], "no_proxy": "*"})

    def _next(self):
        return re.sub(r"(?<=:)\d{4}\b", lambda port: str(self._ports[port[0]]), self.blocks.pop(0))

    def run(self, **variables):
        command = ["bash", "-eo", "pipefail", "-c", self._next()]
        env = self._env | variables
        return subprocess.check_output(
            command, cwd=self.folder, env=env, text=True, timeout=DEADLINE
        )

    def serve(self):
        (self.folder / "stdout").symlink_to("requests.log")
        with (self.folder / "stderr").open("w") as stderr:
            command = ["bash", "-c", f"exec {self._next()}"]
            process = subprocess.Popen(command, cwd=self.folder, env=self._env, stderr=stderr)
        return Gateway(process, self.folder)

    def edit(self):
        with self.edited.expecting("applied"):
            return self.run()

    def secret(self, name):
        return (self.folder / f"{name}.key").read_text().strip()


@pytest.fixture
def backends():
    with Tgi() as old, Tgi() as canary, Tgi() as new:
        for backend, text in ((old, "old"), (canary, "canary"), (new, "new")):
            backend.play(text)
        yield old, canary, new


@pytest.fixture
def reader(tmp_path, backends):
    with ExitStack() as stack:
        ports = {f"808{place}": one.url.rpartition(":")[2] for place, one in enumerate(backends, 1)}
        ports |= {"8000": free_port(), "6379": stack.enter_context(run_redis()).port}
        reader = Reader(tmp_path, ports)
        reader.run()
        gateway = reader.serve()
        stack.callback(gateway.close)
        gateway.wait_until_ready()
        reader.edited = Edited(gateway, tmp_path / "gateway.yaml")
        yield reader


def text_of(reply):
    return reply.json()["choices"][0]["message"]["content"]


def test_the_runbook(reader, backends):
    steps = (read_the_status, add_a_model, rotate_a_key, canary_and_roll_back, replace_weights)
    for step in (*steps, report_tokens, explain_a_slow_request):
        step(reader, backends)
    assert not reader.blocks


def read_the_status(reader, backends):
    def without_numbers(text):
        return re.sub(r"\d[\w.-]*", "N", text)

    assert without_numbers(reader.run()) in without_numbers(PAGE)
    assert json.loads(reader.run())[0]["address"] == backends[0].url


def add_a_model(reader, backends):
    assert "The settings are valid." in reader.edit()
    assert json.loads(reader.run())["choices"][0]["message"]["content"] == "canary"


def rotate_a_key(reader, backends):
    secrets = reader.secret("search"), reader.edit().strip()
    assert [reader.edited.chat("chat", one).status_code for one in secrets] == [200, 200]
    reader.edit()
    assert [reader.edited.chat("chat", one).status_code for one in secrets] == [401, 200]
    assert "applied" in reader.run()


def canary_and_roll_back(reader, backends):
    def ask():
        replies = [reader.edited.chat("chat", reader.secret("search"), str(n)) for n in range(60)]
        reader.edited.gateway.log_line(replies[-1])
        return [text_of(reply) for reply in replies]

    reader.edit()
    canaries = ask().count("canary")
    assert 1 <= canaries <= 9
    assert json.loads(reader.run().splitlines()[1]) == {
        "model": "v2",
        "requests": canaries,
        "errors": 0,
    }
    reader.edit()
    assert set(ask()) == {"old"}


def replace_weights(reader, backends):
    def ask():
        reply = reader.edited.chat("chat", reader.secret("search"))
        return text_of(reply), reply.headers["x-cache"]

    assert ask() == ("old", "hit")
    reader.edit()
    assert ask() == ("new", "miss")
    assert re.fullmatch(r"Deleted \d\d cached answers.\n", reader.run())
    assert ask() == ("new", "miss")


def report_tokens(reader, backends):
    """Two of today's lines are added to the log again, under yesterday's date."""
    expected, yesterday = {"team": ["prompt", "completion"]}, datetime.now(UTC) - timedelta(days=1)
    for team, times in (("admin", 1), ("search", 3)):
        reply = reader.edited.chat("chat", reader.secret(team), team)
        line = reader.edited.gateway.log_line(reply) | {"time": f"{yesterday:%Y-%m-%dT%H:%M:%SZ}"}
        with (reader.folder / "requests.log").open("a") as log:
            log.write(f"{json.dumps(line)}\n" * times)
        usage = reply.json()["usage"]
        expected[team] = [str(times * usage[f"{kind}_tokens"]) for kind in expected["team"]]
    assert {team: counts for team, *counts in map(str.split, reader.run().splitlines())} == expected


def explain_a_slow_request(reader, backends):
    backends[2].play_each([Fault.ERROR], ["new"])
    reply = reader.edited.chat("chat", reader.secret("search"), "Slow")
    reader.edited.gateway.log_line(reply)
    shown = json.loads(reader.run(ID=reply.headers["x-request-id"]))
    attempts = [(one["replica"], one["outcome"]) for one in shown["attempts"]]
    assert attempts == [(backends[2].url, "backend_error"), (backends[2].url, "ok")]
    assert shown["duration_ms"] > shown["attempts"][1]["start_ms"] > shown["queue_ms"]
