"""The gateway as its users run it: a real process on a free port."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import httpx
import openai
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import DEADLINE, eventually

COMMAND = (sys.executable, "-m", "gateway")
REPOSITORY = Path(__file__).parents[2]


class Gateway:
    def __init__(self, process, folder):
        self.process = process
        self._folder = folder

    @property
    def stdout(self):
        return (self._folder / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self._folder / "stderr").read_text(errors="replace")

    @property
    def output(self):
        return self.stderr + self.stdout

    @cached_property
    def url(self):
        listening = re.compile(r"Listening on (https?://[\w.:\[\]-]+:\d+)\D")
        return self.wait_for(lambda: listening.search(self.stderr), "the port", 120)[1]

    @cached_property
    def http(self):
        limits = httpx.Limits(max_connections=None, keepalive_expiry=1)
        # Loading certificates would cost more than most tests, and the URL is plain HTTP.
        return httpx.Client(
            base_url=self.url, timeout=2 * DEADLINE, limits=limits, trust_env=False, verify=False
        )

    @cached_property
    def openai(self):
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=2 * DEADLINE
        )

    def connect(self):
        """A bare socket, for requests that no client would send."""
        url = self.http.base_url
        return socket.create_connection((url.host, url.port), timeout=DEADLINE)

    def wait_for(self, condition, what, deadline=DEADLINE):
        """Like `eventually`, but fails at once if the process ends, and shows its output."""

        def met():
            value = condition()
            assert value or self.process.poll() is None, f"the gateway ended before {what}"
            return value

        try:
            return eventually(met, what, deadline)
        except AssertionError as failure:
            raise AssertionError(f"{failure}\n{self.output}") from None

    def is_ready(self):
        try:
            return self.http.get("/readyz").status_code == 200
        except httpx.TransportError:
            return False

    def wait_until_ready(self, deadline=120):
        self.wait_for(self.is_ready, "readiness", deadline)

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples that have this name and at least these labels."""
        wanted = {(label, str(value)) for label, value in labels.items()}
        return sum(
            s.value for s in self.samples() if s.name == name and wanted <= {*s.labels.items()}
        )

    def log_line(self, reply):
        """The log line of a reply's request: a dict under `log_format: json`, else text."""
        pattern = re.compile(rf"^.*{re.escape(reply.headers['x-request-id'])}.*\n", re.MULTILINE)
        line = self.wait_for(lambda: pattern.search(self.stdout), "the log line")[0]
        return json.loads(line) if line.startswith("{") else line

    def close(self):
        for client in ("http", "openai"):
            if client in vars(self):
                getattr(self, client).close()
        self.process.terminate()
        try:
            self.process.wait(DEADLINE)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def environment(extra=None):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("GATEWAY_")}
    return inherited | {name: str(value) for name, value in (extra or {}).items()}


@contextmanager
def run_gateway(*args, settings=None, env=None, ready=True):
    """Runs `gateway serve ARGS`, with `settings` as its configuration file."""
    with tempfile.TemporaryDirectory(prefix="gateway-") as name:
        folder = Path(name)
        command = [*COMMAND, "serve", "--port", "0", *map(str, args)]
        if settings:
            (folder / "gateway.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
            command += ["--config", str(folder / "gateway.yaml")]
        with (folder / "stdout").open("wb") as stdout, (folder / "stderr").open("wb") as stderr:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=environment(env),
                cwd=REPOSITORY,
            )
        gateway = Gateway(process, folder)
        try:
            assert gateway.url
            if ready:
                gateway.wait_until_ready()
            yield gateway
        finally:
            gateway.close()
