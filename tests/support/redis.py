"""A real redis-server on a free port, which a test may kill, freeze and bring back."""

import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.programs import program
from tests.support.waiting import DEADLINE, eventually


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RedisServer:
    def __init__(self, folder, args, config=None):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(
            "127.0.0.1", self.port, socket_timeout=DEADLINE, retry=Retry(NoBackoff(), 1)
        )
        self.process = None
        self._command = [program("redis-server"), "--port", str(self.port), "--bind", "127.0.0.1"]
        self._command += ["--dir", folder, "--save", "", *map(str, args)]
        if config:  # Sentinel needs a file that it can rewrite
            path = Path(folder) / "redis.conf"
            path.write_text(config)
            self._command.insert(1, str(path))

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        eventually(self._answers, "redis-server")

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def restart(self):
        """Comes back empty, on the same port."""
        self.kill()
        self.start()

    def freeze(self):
        """Connections are still accepted, and nothing is answered."""
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def _answers(self):
        assert self.process.poll() is None, f"{self._command} ended"
        try:
            return self.client.ping()
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False


@contextmanager
def run_redis(*args, config=None):
    with tempfile.TemporaryDirectory(prefix="redis-") as folder:
        server = RedisServer(folder, args, config)
        try:
            server.start()
            yield server
        finally:
            server.client.close()
            server.kill()
