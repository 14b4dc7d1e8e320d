"""The format of a forced call: one of some functions, as the bare JSON that every parser reads."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gateway.core.request import Format, Json
from gateway.grammar import fresh_outline, outline_of
from gateway.grammar.budget import text_of
from gateway.grammar.coarse import coarsened
from gateway.grammar.memory import remembered
from gateway.grammar.regex import Refusal
from gateway.grammar.structure import FREE_OBJECT
from gateway.grammar.work import Exhausted, Meter, spend

_STEPS = 1_000_000  # for the outlines of all the functions; past them, arguments are left free
_MAX_LENGTH = 600_000  # characters of the format


def call_format(schemas: dict[str, str]) -> Format:
    """`schemas` has the text of each function's schema, by the function's name."""
    return Format(schema=json.loads(_call_text(tuple(schemas.items()))), param="tools")


@remembered
def _call_text(schemas: tuple[tuple[str, str], ...]) -> str:
    """However large the arguments are, the names are always bound."""
    outlines = {name: FREE_OBJECT for name, _ in schemas}
    with suppress(Exhausted), Meter(_STEPS):
        for name, text in schemas:
            with suppress(Refusal, RecursionError):
                outlines[name] = fresh_outline(text, True)
    for levels in (None, 1):
        with suppress(Exhausted, RecursionError), Meter(_STEPS):
            cut = {k: coarsened(one, levels) if levels else one for k, one in outlines.items()}
            text = text_of(Format(schema=_one_of(cut)))
            if len(text) <= _MAX_LENGTH and outline_of(text, False):
                return text
    return json.dumps(_call(list(outlines), FREE_OBJECT))


def _one_of(outlines: dict[str, Json]) -> Json:
    calls = []
    definitions: Json = {}
    for place, (name, outline) in enumerate(outlines.items()):
        rename = f"f{place}x{{}}".format  # the functions' own $defs may share names
        arguments = _renamed(outline, rename)
        definitions |= {rename(key): one for key, one in arguments.pop("$defs", {}).items()}
        calls.append(_call([name], arguments))
    schema: Json = calls[0] if len(calls) == 1 else {"anyOf": calls}
    return schema | ({"$defs": definitions} if definitions else {})


def _call(names: list[str], arguments: Json) -> Json:
    return {
        "type": "object",
        "properties": {"name": {"type": "string", "enum": names}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _renamed(schema: Any, rename: Callable[[str], str]) -> Any:
    spend(1)
    if isinstance(schema, list):
        return [_renamed(one, rename) for one in schema]
    if not isinstance(schema, dict):
        return schema
    if isinstance(schema.get("$ref"), str):
        return schema | {"$ref": "#/$defs/" + rename(schema["$ref"].removeprefix("#/$defs/"))}
    if isinstance(schema.get("enum"), list):  # its values are data, whatever they look like
        return dict(schema)
    return {name: _renamed(one, rename) for name, one in schema.items()}
