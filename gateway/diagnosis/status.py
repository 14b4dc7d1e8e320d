"""`gateway status`: asks a running gateway for /status, and lays it out."""

import ssl
from collections.abc import Iterator

import httpx

from gateway.config.settings import Settings
from gateway.config.sources import ADMIN_KEY
from gateway.config.values import backend_url, header_safe
from gateway.core.errors import SetupError
from gateway.core.request import Json
from gateway.diagnosis.terminal import printable

_SECONDS = 10


def own_url(settings: Settings) -> str:
    host = settings.host.strip("[]")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if settings.tls_cert else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{settings.port}"


def admin_key(settings: Settings) -> str:
    for key in settings.keys:
        if key.admin and key.key:
            return key.key[0]
    raise SetupError(f"give a key that has admin: true, with --api-key or {ADMIN_KEY}")


def fetch(typed: str, key: str, ca: str | None) -> Json:
    try:
        url = backend_url(typed.rstrip("/").removesuffix("/status")) + "/status"
    except ValueError:
        raise SetupError("expected the gateway's URL, such as http://127.0.0.1:8000") from None
    try:
        headers = {"authorization": f"Bearer {header_safe(key)}"}
    except ValueError as error:
        raise SetupError(f"the key {error}") from None
    try:
        trusted = ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise SetupError(f"--ca: cannot read certificates from {ca}: {error.strerror}") from None
    try:
        reply = httpx.get(url, headers=headers, verify=trusted, timeout=_SECONDS, trust_env=False)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise SetupError(f"cannot reach {url}: {error}{_hint(error, url)}") from None
    return _read(reply, url)


def _hint(error: Exception, url: str) -> str:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "; use a name that the certificate has, and give its authority with --ca"
    hung_up = isinstance(error, httpx.RemoteProtocolError | httpx.ReadError)
    return "; does it serve https://?" * (hung_up and url.startswith("http:"))


def _read(reply: httpx.Response, url: str) -> Json:
    try:
        body: Json = reply.json()
        if reply.status_code == 200 and "last_reload" in body:
            return body
        problem = body["error"]["message"]
    except (ValueError, LookupError, TypeError):
        problem = "It does not answer like a gateway."
    raise SetupError(printable(f"{url} gave {reply.status_code}: {problem}"))


def as_text(status: Json) -> str:
    return "\n".join(map(printable, _lines(status)))


def _lines(status: Json) -> Iterator[str]:
    workers = status["workers"]
    yield f"Gateway:  {status['version']}, {workers['answering']} of {workers['wanted']} workers"
    yield f"Redis:    {_redis(status['redis'])}"
    yield from _reload(status["last_reload"])
    for split in status["splits"]:
        total = sum(split["split"].values())
        sides = (f"{name} {100 * weight / total:.4g}%" for name, weight in split["split"].items())
        yield f"Split:    {split['name']}: {', '.join(sides)}"
    for model in status["models"]:
        yield ""
        yield from _model(model)


def _redis(link: Json | None) -> str:
    if link is None:
        return "none"
    problem = f" ({link['problem']})" if link["problem"] else ""
    return f"{link['address']}, {'up' if link['up'] else 'down'}{problem}"


def _reload(last: Json | None) -> Iterator[str]:
    if last is None:
        yield "Reload:   none since the start"
        return
    yield f"Reload:   {last['result']} at {last['time']}"
    for line in (last["error"] or "").splitlines():
        yield f"          {line}"
    if last["needs_restart"]:
        yield f"          needs a restart: {', '.join(last['needs_restart'])}"


def _model(model: Json) -> Iterator[str]:
    queue, replicas = model["queue"], model["replicas"]
    yield f"Model:    {model['name'] or '(no name yet)'}, {'not ' * (not model['ready'])}ready"
    yield (
        f"Queue:    {queue['in_flight']} in flight, {queue['queued']} queued; "
        f"{queue['places_in_use']} of {queue['places'] or 'unlimited'} places in use, "
        f"{queue['waiting_for_place']} waiting for one"
    )
    width = max((len(replica["address"]) for replica in replicas), default=0)
    for replica in replicas:
        engine = replica["engine"] or "engine unknown"
        yield (
            f"Replica:  {replica['address']:{width}}  {replica['health']}, {engine}, "
            f"load {replica['load']}"
        )
        if fault := replica["last_fault"]:
            yield f"          last fault at {fault['time']}: {fault['message']}"
