"""Other proxies. Each keeps its defaults, but for what holds it to loopback or caps the load."""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import click

from benchmarks.client import Failure
from benchmarks.lab import Lab, Process, free_port, program

PINS = {"smg": "smg==1.13.0", "litellm": "litellm[proxy]==1.108.22"}

_NGINX_PROGRAM = Path(sys.prefix, "peers/nginx/usr/sbin/nginx")
_NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events { worker_connections 8192; }
http {
    access_log access.log;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    client_max_body_size 16m; client_body_buffer_size 2m;
    upstream backend { %s keepalive 128; }
    server {
        listen 127.0.0.1:%d backlog=4096;
        location / {
            proxy_pass http://backend;
            proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
        }
    }
}
"""


class Server(Protocol):
    port: int
    url: str


def installed(name: str) -> Path:
    return Path(sys.prefix, "peers", name, "bin", name)


def install(name: str) -> None:
    """Each peer gets a folder of its own, inside this environment."""
    if name in PINS:
        _from_pypi(name)
    elif name == "nginx" and not _NGINX_PROGRAM.exists() and shutil.which("apt-get"):
        _unpack_nginx()


def _unpack_nginx() -> None:
    """Debian's package, without root and without starting a service."""
    folder = _NGINX_PROGRAM.parents[2]
    folder.mkdir(parents=True, exist_ok=True)
    click.echo(f"Unpacking nginx into {folder}", err=True)
    command = "apt-get -qq download nginx && dpkg-deb -x nginx_*.deb . && rm nginx_*.deb"
    subprocess.run(["sh", "-c", command], cwd=folder, stdout=sys.stderr)


def _from_pypi(name: str) -> None:
    folder = installed(name).parents[1]
    stamp = folder / "pin"
    if stamp.exists() and stamp.read_text() == PINS[name]:
        return
    click.echo(f"Installing {PINS[name]} into {folder}", err=True)
    pip = [str(folder / "bin/python"), "-m", "pip", "install", "--quiet", PINS[name]]
    for command in ([sys.executable, "-m", "venv", str(folder)], pip):
        if subprocess.run(command, stdout=sys.stderr).returncode:
            raise Failure(f"could not install {PINS[name]}; the reason is above")
    stamp.write_text(PINS[name])


def nginx(lab: Lab, *backends: Server, method: str = "") -> Process:
    """`method` is a directive that chooses among the backends. Without one they take turns."""
    port = free_port()
    upstream = method + "".join(f"server 127.0.0.1:{backend.port};" for backend in backends)
    config = lab.write(f"nginx-{port}.conf", (_NGINX % (upstream, port)).encode())
    path = _NGINX_PROGRAM if _NGINX_PROGRAM.exists() else program("nginx")
    return lab.start("nginx", port, [path, "-p", lab.folder, "-c", config, "-e", "stderr"])


def smg(lab: Lab, *backends: Server, flags: Sequence[object] = ()) -> Process:
    port = free_port()
    command = [
        *(installed("smg"), "launch", "--worker-urls", *(backend.url for backend in backends)),
        *("--host", "127.0.0.1", "--port", port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
        "--disable-tokenizer-autoload",  # it would ask the Hub. Tracing is off unless asked for.
    ]
    return lab.start("smg", port, [*command, *flags])
