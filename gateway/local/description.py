"""Reads a model's JSON files, and refuses those that say something with no translation."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class Unconvertible(Exception):
    """The message names the part of the model that has no translation."""


@contextmanager
def damage_refused() -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Unconvertible(f"its files are damaged or incomplete ({error!r:.200})") from None


def read(folder: Path, name: str) -> Any:
    if not (folder / name).is_file():
        raise Unconvertible(f"it has no {name}")
    return json.loads((folder / name).read_bytes())


def read_if_there(folder: Path, name: str) -> Any:
    return read(folder, name) if (folder / name).is_file() else {}


def require_plain(name: str, fields: Mapping[str, Any], plain: Mapping[str, Any]) -> None:
    """If the file has one of the fields in `plain`, it must have that value."""
    for field, value in plain.items():
        if fields.get(field, value) != value:
            raise Unconvertible(f"its {name} sets {field}")
