"""What is measured. Each keeps its defaults, but for what holds it to loopback or caps the load."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import orjson

from benchmarks.client import KEY, Failure
from benchmarks.lab import Lab, Process, free_port, program
from benchmarks.tgi import MODEL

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
    upstream backend { server 127.0.0.1:%d; keepalive 128; }
    server {
        listen 127.0.0.1:%d backlog=4096;
        location / {
            proxy_pass http://backend;
            proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
        }
    }
}
"""
_LITELLM_ENVIRONMENT = {
    "LITELLM_MODE": "PRODUCTION",  # reads no .env file
    "LITELLM_TELEMETRY_DISABLED": "true",
    # It would otherwise download each of these.
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "true",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "true",
    "LITELLM_LOCAL_BLOG_POSTS": "true",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "true",
    "AIOHTTP_CONNECTOR_LIMIT": "4096",
    "AIOHTTP_CONNECTOR_LIMIT_PER_HOST": "4096",
}


def _installed(name: str) -> Path:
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
    folder = _installed(name).parents[1]
    stamp = folder / "pin"
    if stamp.exists() and stamp.read_text() == PINS[name]:
        return
    click.echo(f"Installing {PINS[name]} into {folder}", err=True)
    pip = [str(folder / "bin/python"), "-m", "pip", "install", "--quiet", PINS[name]]
    for command in ([sys.executable, "-m", "venv", str(folder)], pip):
        if subprocess.run(command, stdout=sys.stderr).returncode:
            raise Failure(f"could not install {PINS[name]}; the reason is above")
    stamp.write_text(PINS[name])


def gateway(lab: Lab, backend: Process, **settings: Any) -> Process:
    return lab.gateway(backends=backend.url, **settings)


def _relay(lab: Lab, backend: Process) -> Process:
    return lab.module("cost.relay", backend.url)


def _nginx(lab: Lab, backend: Process) -> Process:
    port = free_port()
    config = lab.write("nginx.conf", (_NGINX % (backend.port, port)).encode())
    nginx = _NGINX_PROGRAM if _NGINX_PROGRAM.exists() else program("nginx")
    command = [nginx, "-p", lab.folder, "-c", config, "-e", "stderr"]
    return lab.start("nginx", port, command)


def _smg(lab: Lab, backend: Process) -> Process:
    port = free_port()
    command = [
        *(_installed("smg"), "launch", "--worker-urls", backend.url),
        *("--host", "127.0.0.1", "--port", port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
        "--disable-tokenizer-autoload",  # it would ask the Hub. Tracing is off unless asked for.
    ]
    return lab.start("smg", port, command)


def _litellm(lab: Lab, backend: Process) -> Process:
    port = free_port()
    upstream = {"model": f"openai/{MODEL}", "api_base": f"{backend.url}/v1", "api_key": KEY}
    settings = {
        "model_list": [{"model_name": MODEL, "litellm_params": upstream}],
        "general_settings": {"master_key": KEY},
    }
    config = lab.write("litellm.yaml", orjson.dumps(settings))
    command = [_installed("litellm"), "--config", config, "--host", "127.0.0.1", "--port", port]
    return lab.start("litellm", port, command, _LITELLM_ENVIRONMENT)


SUBJECTS: dict[str, Callable[[Lab, Process], Process]] = {
    "gateway": gateway,
    "relay": _relay,
    "nginx": _nginx,
    "smg": _smg,
    "litellm": _litellm,
}
