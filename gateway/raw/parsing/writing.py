"""Calls as a template writes them: whether they can be read back, and for one that omits them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from gateway.core.request import Json
from gateway.raw.parsing.parser import Parser
from gateway.raw.parsing.syntax import Family


def reads_call(family: Family, turn: str, name: str, arguments: Json) -> bool:
    """Whether the parser finds this call in a rendered turn, whatever stands around it."""
    starts = [match.start() for match in re.finditer(r"[{\[]|to=", turn)]
    for start in (0, *starts) if family.bare_calls or family.python or family.headers else (0,):
        parser = Parser(family, [{"name": name}], "")
        pieces = parser.feed(turn[start:]) + parser.finish(cut=False)
        parser.close()
        written = "".join([text for kind, text in pieces if kind == "arguments"])
        with suppress(ValueError):
            if json.loads(written) == arguments:
                return True
    return False


def write_calls(family: Family, functions: Sequence[Json]) -> str:
    """Each function has a name, and arguments that are an object or else text."""
    opener, closer = family.sections[0]
    if family.past_calls == "python":
        return f"{opener}[{', '.join(map(_python_call, functions))}]{closer}"
    return f"{opener}{_json(list(functions))}{closer}"


def _python_call(function: Json) -> str:
    arguments = function["arguments"]
    if isinstance(arguments, dict):
        arguments = ", ".join(f"{key}={_python(value)}" for key, value in arguments.items())
    return f"{function['name']}({arguments})"


def _python(value: object) -> str:
    return str(value) if value is None or isinstance(value, bool) else _json(value)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
