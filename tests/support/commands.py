"""The commands that end by themselves, run in the test's process to save Python's start-up."""

import logging
import os

from click.testing import CliRunner

from gateway.cli import main


def run_command(*args, stdin=None, env=None):
    """The result has `exit_code`, `stdout` and `stderr`. Colours are kept, as on a terminal."""
    unset = {name: None for name in os.environ if name.startswith("GATEWAY_")}
    handlers, logging.root.handlers = logging.root.handlers, []
    try:
        options = {"input": stdin, "env": unset | (env or {}), "catch_exceptions": False}
        return CliRunner().invoke(main, list(map(str, args)), color=True, **options)
    finally:
        logging.root.handlers = handlers


def flags_of(settings):
    return [part for name, value in settings.items() for part in (f"--{name}", value)]
