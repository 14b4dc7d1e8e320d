"""The `gateway` command."""

import asyncio
import json
import os
import sys
from typing import Any, Literal, get_args, get_origin

import click

from gateway import server
from gateway.app import Gateway
from gateway.config.files import Files
from gateway.config.settings import Settings
from gateway.config.sources import (
    ADMIN_KEY,
    FILE_ONLY,
    LISTS,
    flag_name,
    load_settings,
    load_some,
    variable_name,
)
from gateway.core.errors import SetupError
from gateway.core.version import __version__
from gateway.diagnosis import doctor as doctoring
from gateway.diagnosis import explain as explaining
from gateway.diagnosis import status as reporting
from gateway.diagnosis.session import WIRES
from gateway.local import DEFAULT_MODEL, require_extra, with_local_engine
from gateway.server.source import Source
from gateway.server.tls import read_identity
from gateway.telemetry.logs import configure_logging
from gateway.telemetry.outlet import STDERR

# These come first in the help. The rest are for tuning.
_MAIN_FLAGS = (
    *("backends", "local", "dialect", "tokenizer", "backend_token", "redis", "cache"),
    *("api_keys", "host", "port", "workers"),
)
_PLACEHOLDERS = {"backends": "URL", "redis": "URL", "local": "[REPO_OR_GGUF]", "api_keys": "KEY"}

_CONFIG = click.Option(["--config"], metavar="FILE", help="YAML settings file.")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SetupError as error:
            STDERR.flush()  # the log is written by a thread, and the error has to come last
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """An OpenAI-compatible gateway over raw generation backends."""
    configure_logging("plain")


def _option(name: str) -> click.Option:
    """Values stay text, so that flags, variables and the file are checked by the same code."""
    field, flag = Settings.model_fields[name], flag_name(name)
    text = " ".join((field.description or "").replace("`", "").split())
    if field.default not in (None, []):
        text += f" [default: {field.default}]"
    if field.annotation in (bool, bool | None):
        return click.Option([f"{flag}/--no-{flag[2:]}", name], default=None, help=text)
    placeholder = _PLACEHOLDERS.get(name, "N" if field.annotation in (int, float) else "TEXT")
    if get_origin(field.annotation) is Literal:
        placeholder = "|".join(get_args(field.annotation))
    bare: dict[str, Any] = (
        {"is_flag": False, "flag_value": DEFAULT_MODEL} if name == "local" else {}
    )
    return click.Option(
        [flag, name], multiple=name in LISTS, metavar=placeholder, help=text, **bare
    )


def _with_settings(command: click.Command) -> click.Command:
    rest = [name for name in Settings.model_fields if name not in (*_MAIN_FLAGS, *FILE_ONLY)]
    command.params.append(_CONFIG)
    command.params += [_option(name) for name in (*_MAIN_FLAGS, *rest)]
    command.epilog = "Each flag has a variable: --api-key is GATEWAY_API_KEY."
    return command


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, ())}


def _settings(config: str | None, **flags: Any) -> Settings:
    settings = load_settings(_given(flags), config, os.environ)
    configure_logging(settings.log_format)
    return settings


@_with_settings
@main.command()
def serve(config: str | None, **flags: Any) -> None:
    """Serve OpenAI's API over --backend URL, --local or --config FILE.

    SIGHUP, or a change to the file, reloads the settings.
    """
    server.serve(Source(_given(flags), config, dict(os.environ)))


@_with_settings
@main.command()
@click.argument("file", required=False)
def check(file: str | None, config: str | None, **flags: Any) -> None:
    """Validate settings as start-up would, without calling a backend."""
    if file and config:
        raise click.UsageError("Give FILE or --config, not both.")
    settings = _settings(file or config, **flags)
    local = {model.name: model.local for model in settings.models} or {
        settings.name: settings.local
    }
    if any(local.values()):
        require_extra()
    read_identity(settings, Files())
    app = Gateway(settings)
    click.echo("The settings are valid.")
    for model in settings.served_models():
        source = local.get(model.name)
        backends = f"local {source}" if source else ", ".join(model.backends)
        name = model.name or "named by its backend"
        click.echo(f"Model: {name} ({backends}), cache {model.cache}")
    for split in app.service.catalog.splits:
        sides = ", ".join(f"{side.name} {weight:g}" for side, weight in split.weights.items())
        click.echo(f"Split: {split.name} ({sides})")
    click.echo(f"Store: {app.store_address}")
    click.echo(f"Keys:  {len(settings.keys) + len(settings.api_keys) or 'none; anyone may call'}")


@_with_settings
@main.command()
@click.argument("words", metavar="REQUEST", nargs=-1)
@click.option("--route", type=click.Choice(list(WIRES)), help="By default, what the fields imply.")
@click.option("--caller", metavar="NAME", help="The name of the key to use. By default, the first.")
@click.option("--json", "as_json", is_flag=True, help="Print the explanation as JSON.")
def explain(
    words: tuple[str, ...], route: str | None, caller: str | None, as_json: bool, **flags: Any
) -> None:
    """Run one request past the cache, and show all that was done for it.

    REQUEST is JSON text, @FILE, - for standard input, or the words of one user message.
    """
    if not words:
        hint = " --local took the word after it for its model: put the request first."
        raise click.UsageError("Give a request." + hint * bool(flags["local"]))
    settings = _settings(**flags)
    route, body = explaining.read_request(" ".join(words), route, settings)
    with with_local_engine(settings) as settings:
        outcome = asyncio.run(explaining.run(settings, route, body, caller))
    click.echo(explaining.as_json(outcome) if as_json else explaining.as_text(outcome))
    sys.exit(0 if outcome.status == 200 else 1)


@main.command(params=[_option(name) for name in doctoring.SETTINGS])
@click.argument("url")
def doctor(url: str, **flags: Any) -> None:
    """Probe the backend at URL with a few small requests, bare and through the gateway."""
    given = {name: value for name, value in flags.items() if value is not None}
    variables = map(variable_name, doctoring.SETTINGS)
    environment = {name: os.environ[name] for name in variables if name in os.environ}
    settings = load_settings(given | doctoring.PATIENCE | {"backends": url}, None, environment)
    sys.exit(0 if asyncio.run(doctoring.examine(settings, click.echo)) else 1)


@main.command(params=[_CONFIG])
@click.argument("url", required=False)
@click.option("--api-key", metavar="KEY", envvar=ADMIN_KEY, help=f"An admin key, or {ADMIN_KEY}.")
@click.option("--ca", metavar="FILE", help="The authority that signs the gateway's certificate.")
@click.option("--json", "as_json", is_flag=True, help="Print the status as JSON.")
def status(
    url: str | None, config: str | None, api_key: str | None, ca: str | None, as_json: bool
) -> None:
    """Show a running gateway's replicas, queues, Redis and last reload.

    Without a URL or a key, they are taken from the settings.
    """
    url = url or reporting.own_url(load_some(("host", "port", "tls_cert"), {}, config, os.environ))
    api_key = api_key or reporting.admin_key(load_some(["keys"], {}, config, os.environ))
    found = reporting.fetch(url, api_key, ca)
    click.echo(json.dumps(found, indent=2) if as_json else reporting.as_text(found))


@main.group()
def cache() -> None:
    """Manage the cached answers."""


@cache.command(params=[_CONFIG, _option("redis")])
def flush(config: str | None, **flags: Any) -> None:
    """Delete every cached answer from Redis, and nothing else."""
    from gateway.cache.flush import flush_answers  # the Redis client is slow to load

    url = load_some(["redis"], _given(flags), config, os.environ).redis
    if url is None:
        raise SetupError(
            "no Redis is set, so nothing was deleted; give --redis URL or --config FILE. A gateway "
            "without Redis keeps answers in its own memory: change its cache_version instead"
        )
    count = asyncio.run(flush_answers(url))
    click.echo(f"Deleted {count} cached answer{'s' * (count != 1)}.")
