"""From bytes to a validated body, with errors that name the field."""

import codecs
from typing import Annotated, Any, TypeVar

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from gateway.config.settings import Settings
from gateway.core import large_json
from gateway.core.checkpoint import checkpoint
from gateway.core.errors import GatewayError, invalid
from gateway.core.request import Json

T = TypeVar("T")

_VALUES_PER_ITEM = 10  # a number costs far less than a string, list or object
_NESTED = frozenset({dict, list})
_NOT_MARKS = bytes(set(range(256)) - set(b'"{[,'))
_BACKSLASH = ord("\\")
_SMALL_BYTES, _SLICE_BYTES = 2 * 1024, 1024 * 1024
_ITEM_BYTES, _VALUE_BYTES = 160, 48  # in memory, with the copies that validation makes


def _whole_number(value: Any) -> Any:
    return int(value) if type(value) is float and value.is_integer() else value


# JSON has one kind of number, so 100.0 is an integer. It goes last in an annotation.
Whole = BeforeValidator(_whole_number)
# A long list of bad items must not make a long list of errors.
List = Annotated[list[T], Field(fail_fast=True)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


B = TypeVar("B", bound=BaseModel)


def parse_json(data: bytes, settings: Settings, marks: "Marks | None" = None) -> Json:
    """Whatever the content type says: curl sends a form's by default."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell writes files
        try:
            data = data.decode("utf-16").encode()
        except UnicodeError:
            raise invalid(None, "The request body is broken UTF-16. Send it as UTF-8.") from None
    data = data.removeprefix(codecs.BOM_UTF8)
    if len(data) > (most := settings.max_json_items) and _too_many_items(data, marks, most):
        raise invalid(
            None,
            f"The request body may hold at most {most} strings, lists and objects, "
            f"and {_VALUES_PER_ITEM * most} token ids or other values.",
        )
    try:
        payload = large_json.loads(data)
    except orjson.JSONDecodeError as error:
        raise invalid(None, _why_not_json(data, error, settings)) from None
    if not isinstance(payload, dict):
        raise invalid(None, "The request body must be a JSON object.")
    limit = settings.max_json_depth
    if (marks.brackets if marks else data.count(b"{") + data.count(b"[")) > limit:
        for name, value in payload.items():
            if deeper_than(value, limit - 1):
                raise invalid(name[:100], f"{name[:100]}: JSON may nest at most {limit} deep.")
    return payload


class Marks:
    """How many of JSON's marks a text has. Those inside strings count too."""

    __slots__ = ("brackets", "commas", "quotes")

    def __init__(self, data: bytes) -> None:
        self.brackets = self.commas = self.quotes = 0
        for start in range(0, len(data), _SLICE_BYTES):
            checkpoint()
            marks = data[start : start + _SLICE_BYTES].translate(None, _NOT_MARKS)
            quotes, commas = marks.count(b'"'), marks.count(b",")
            self.quotes += quotes
            self.commas += commas
            self.brackets += len(marks) - quotes - commas


def survey(data: bytes, settings: Settings) -> tuple[int, Marks | None]:
    """About how many bytes it will take once it has been read, and the marks for `parse_json`."""
    if len(data) <= _SMALL_BYTES:  # counting would cost more than it could find
        return 4 * len(data), None
    marks = Marks(data)
    items = min(settings.max_json_items, marks.quotes // 2 + marks.brackets)
    values = min(settings.max_json_items * _VALUES_PER_ITEM, marks.commas)
    # One character outside Latin-1 makes every character of its string take 2 or 4 bytes.
    width = 1 if data.isascii() and not _has_unicode_escape(data) else 3
    return width * len(data) + _ITEM_BYTES * items + _VALUE_BYTES * values, marks


def _has_unicode_escape(data: bytes) -> bool:
    """Looking for one byte is much faster than looking for two."""
    return _BACKSLASH in data and data.rfind(b"\\u") >= 0


def _too_many_items(data: bytes, marks: Marks | None, limit: int) -> bool:
    """Counted before parsing: millions of them would stall every other request for seconds."""

    def over(strings: int, marks: Marks) -> bool:
        return strings + marks.brackets > limit or marks.commas > _VALUES_PER_ITEM * limit

    marks = marks or Marks(data)
    if not over(marks.quotes // 2, marks):
        return False
    data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    strings = Marks(data).quotes // 2
    return strings > limit or over(strings, Marks(b"".join(data.split(b'"')[::2])))


def _why_not_json(data: bytes, error: orjson.JSONDecodeError, settings: Settings) -> str:
    if not data.strip():
        return "The request body is empty. Send a JSON object."
    if data.startswith(b"\x1f\x8b"):
        return "The request body is compressed. Send plain JSON."
    try:
        data.decode()
    except UnicodeDecodeError as broken:
        return f"The request body is not valid UTF-8 at byte {broken.start}."
    if "depth" in error.msg or "recursion" in error.msg:
        return f"The request body's JSON may nest at most {settings.max_json_depth} deep."
    place = f"line {error.lineno}, column {error.colno}"
    return f"The request body is not valid JSON at {place}: {error.msg}."


def deeper_than(value: Any, limit: int) -> bool:
    level = [value] if type(value) in _NESTED else []
    for _ in range(limit):
        checkpoint()
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in _NESTED
        ]
        if not level:
            return False
    return True


def validate(shape: type[B], payload: Json) -> B:
    try:
        return shape.model_validate(payload)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False, include_input=False), payload) from None


def _explain(problems: list[ErrorDetails], payload: Json) -> GatewayError:
    """A union fails once per branch. The branch that got furthest is the one that was meant."""
    first = problems[0]["loc"][:1]
    located = [(_path(one, payload), one["msg"]) for one in problems if one["loc"][:1] == first]
    path = max((path for path, _ in located), key=len)
    reasons = dict.fromkeys(_reword(reason) for place, reason in located if place == path)
    return invalid(path or None, f"{path}: {', or '.join(reasons)}.")


def _reword(reason: str) -> str:
    reason = reason.partition(" or instance of")[0].replace("dictionary", "object")
    return reason.removeprefix("Input ").removeprefix("Value error, ")


def _path(problem: ErrorDetails, value: Any) -> str:
    """The problem's place in the body, without the names of union branches."""
    path = ""
    for part in problem["loc"]:
        if isinstance(value, list) and isinstance(part, int):
            path, value = f"{path}[{part}]", value[part]
        elif isinstance(value, dict) and part in value:
            path, value = f"{path}.{str(part)[:100]}", value[part]
    if problem["type"] == "missing":
        path += f".{problem['loc'][-1]}"
    return path.lstrip(".")
