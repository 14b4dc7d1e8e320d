"""Runs a client with an empty home and environment, on a network that holds only the gateway."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.clients.relay import relay

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
FOLDER = Path(os.environ.get("GATEWAY_CLIENTS") or _CACHE / "gateway-clients")
HOME, PROJECT = "/home/dev", "/home/dev/project"
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/passwd", "/etc/ssl")
_DEADLINE = 280


def installed(pattern):
    """The file that scripts/clients put there. These tests are not part of CI, so they skip."""
    found = sorted(FOLDER.glob(pattern))
    if not (found and shutil.which("bwrap")):
        pytest.skip(f"{pattern} or bubblewrap is missing; scripts/clients sets them up")
    return found[0]


class Sandbox:
    def __init__(self, home, gateway):
        self.home = home
        self.project = home / "project"
        self.project.mkdir()
        self._address = (gateway.http.base_url.host, gateway.http.base_url.port)
        self._programs = home / "bin"
        self._programs.mkdir()

    def write(self, path, text):
        (self.home / path).parent.mkdir(parents=True, exist_ok=True)
        (self.home / path).write_text(text)

    def link(self, name, program):
        (self._programs / name).symlink_to(program)

    def run(self, script, arguments=(), env=None):
        """The arguments are added to the script's last command. Gives all that it printed."""
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path := f"{folder}/gateway")
            listener.listen()
            relay(listener, socket.AF_INET, self._address)
            inside = [os.path.realpath(sys.executable), "/relay.py", "/gateway.socket"]
            shell = ["sh", "-ec", f'{script.rstrip()} "$@"', "sh", *arguments]
            try:
                done = subprocess.run(
                    [*self._bubblewrap(path, env or {}), *inside, *shell],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env={},
                    timeout=_DEADLINE,
                )
            finally:
                listener.shutdown(socket.SHUT_RDWR)
        output = done.stdout.decode(errors="replace")
        assert done.returncode == 0, output[-3000:]
        return output

    def _bubblewrap(self, gateway_socket, env):
        node = Path(shutil.which("node") or "/usr/bin/node").resolve().parent
        command = [shutil.which("bwrap"), "--die-with-parent", "--unshare-net", "--unshare-pid"]
        command += ["--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"]
        for path in (*_SYSTEM, sys.base_prefix, node, FOLDER):
            command += ["--ro-bind-try", path, path]
        command += ["--ro-bind", Path(__file__).with_name("relay.py"), "/relay.py"]
        command += ["--bind", gateway_socket, "/gateway.socket", "--bind", self.home, HOME]
        for name, value in (
            {"HOME": HOME, "PATH": f"{HOME}/bin:{node}:/usr/bin:/bin"} | env
        ).items():
            command += ["--setenv", name, value]
        return [*map(str, command), "--chdir", PROJECT]
