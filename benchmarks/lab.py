"""The processes of one run: starting them, reading their CPU and memory, and ending them."""

import asyncio
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import click
import orjson
import psutil
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.client import Failure, fetch
from gateway.core.errors import SetupError

T = TypeVar("T")

REPOSITORY = Path(__file__).parents[1]
MIB = 1024 * 1024
PATIENCE = 120  # seconds; only a failing run waits this long

# Nothing else is passed on, so no setting, proxy or key of the caller's reaches a process.
_INHERITED = ("PATH", "HOME", "HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "LD_LIBRARY_PATH")


class Process:
    """A server on a loopback port. It keeps the port and the log when it is started again."""

    def __init__(
        self, port: int, command: Sequence[object], log: Path, env: Mapping[str, str], stdin: bytes
    ) -> None:
        self.port, self.url, self.log = port, f"http://127.0.0.1:{port}", log
        self._command, self._stdin = [str(word) for word in command], stdin
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        self._env = {**inherited, "HF_HUB_OFFLINE": "1", **env}
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self._popen = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._env,
                cwd=REPOSITORY,
            )
        self.pid = self._popen.pid
        assert self._popen.stdin
        os.write(self._popen.stdin.fileno(), self._stdin)

    @property
    def status(self) -> int | None:
        """None while it runs."""
        return self._popen.poll()

    def signal(self, number: signal.Signals) -> None:
        self._popen.send_signal(number)

    def kill(self) -> None:
        for process in self._tree():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        with self._popen:
            self._popen.wait()

    async def until(self, condition: Callable[[], Awaitable[object]], what: str) -> None:
        """Polls, through refused connections. Fails at once if the process ends."""
        give_up = time.monotonic() + PATIENCE
        while self.status is None and time.monotonic() < give_up:
            with suppress(ConnectionError):
                if await condition():
                    return
            await asyncio.sleep(0.01)
        raise Failure(f"gave up waiting for {what}. {self.last_words()}")

    def last_words(self) -> str:
        return f"The log of {self.log.stem} ends:\n{self.log.read_text(errors='replace')[-2000:]}"

    async def serving(self, path: str) -> "Process":
        async def answers() -> bool:
            return (await fetch(self.port, path)).status == 200

        await self.until(answers, path)
        return self

    async def finds(self, replicas: int) -> "Process":
        """For a gateway: until so many replicas are healthy, over all its models."""

        async def found() -> bool:
            return await self.metric("gateway_replicas", state="healthy") == replicas

        await self.serving("/readyz")
        await self.until(found, f"{replicas} healthy replicas")
        return self

    async def listening(self) -> None:
        async def accepts() -> bool:
            (await asyncio.open_connection("127.0.0.1", self.port))[1].close()
            return True

        await self.until(accepts, "its port")

    def cpu(self) -> float:
        """User plus system seconds of the whole tree. /proc counts only in steps of 10 ms."""
        # This clock id is what clock_getcpuclockid(3) gives, which Python does not wrap.
        return sum(time.clock_gettime(~process.pid << 3 | 2) for process in self._tree())

    def memory(self) -> float:
        """Resident MiB of the whole tree."""
        return sum(process.memory_info().rss for process in self._tree()) / MIB

    def peak_memory(self) -> float:
        """The most resident MiB of the main process since the last call."""
        peak = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{self.pid}/status").read_text())
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")
        return int(peak[0]) / 1024

    async def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have this name and at least these labels."""
        page = (await fetch(self.port, "/metrics")).body.decode()
        families = text_string_to_metric_families(page)
        named = [sample for family in families for sample in family.samples if sample.name == name]
        if not named:
            raise Failure(f"/metrics has no {name}")
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())

    def _tree(self) -> list[psutil.Process]:
        if self.status is not None:
            return []
        root = psutil.Process(self.pid)
        return [root, *root.children(recursive=True)]


class Lab:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes: list[Process] = []

    def start(
        self,
        name: str,
        port: int,
        command: Sequence[object],
        env: Mapping[str, str] | None = None,
        stdin: bytes = b"",
    ) -> Process:
        log = self.folder / f"{name}-{port}.log"
        self.processes.append(Process(port, command, log, env or {}, stdin))
        return self.processes[-1]

    def write(self, name: str, content: bytes) -> Path:
        (self.folder / name).write_bytes(content)
        return self.folder / name

    def module(self, name: str, *args: object) -> Process:
        """Runs a module of this package, whose first argument is its port."""
        port = free_port()
        return self.start(name, port, [sys.executable, "-m", f"benchmarks.{name}", port, *args])

    def gateway(self, stdout: str | None = None, **settings: Any) -> Process:
        port = free_port()
        config = self.write(f"gateway-{port}.yaml", orjson.dumps(settings | {"port": port}))
        command = [sys.executable, "-m", "gateway", "serve", "--config", config]
        if stdout is not None:
            command = ["sh", "-c", 'exec "$@" >"$0"', stdout, *command]
        return self.start("gateway", port, command)

    def redis(self) -> Process:
        port = free_port()
        options = ["--port", port, "--bind", "127.0.0.1", "--dir", self.folder, "--save", ""]
        return self.start("redis", port, [program("redis-server"), *options])


@contextmanager
def open_lab() -> Iterator[Lab]:
    with tempfile.TemporaryDirectory(prefix="gateway-benchmark-") as folder:
        lab = Lab(Path(folder))
        try:
            yield lab
        finally:
            for process in lab.processes:
                process.kill()


def run(main: Coroutine[Any, Any, T]) -> T:
    """Runs a command's coroutine. SIGTERM unwinds it like Ctrl-C, so no process is left."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        return uvloop.run(main)
    except (Failure, SetupError) as error:
        raise click.ClickException(str(error)) from None


def free_port() -> int:
    """Below the range of outgoing connections, so that none takes it during a restart."""
    while True:
        port = 10000 + int.from_bytes(os.urandom(2)) % 20000
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def program(name: str) -> str:
    prefix = Path(sys.prefix)
    folders = [prefix / "bin", *prefix.glob("tools/*/bin"), *os.get_exec_path(), "/usr/sbin"]
    if found := shutil.which(name, path=os.pathsep.join(map(str, folders))):
        return found
    raise Failure(f"{name} is needed here. Install it and put it on PATH.")
