"""Following a `$ref` inside a JSON schema."""

from typing import Any
from urllib.parse import unquote


def follow(root: Any, ref: str) -> dict[str, Any] | bool | None:
    """The schema that a local `$ref` points to. None if it points elsewhere, or to no schema."""
    if ref != "#" and not ref.startswith("#/"):
        return None
    node = root
    try:
        for step in unquote(ref).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return node if isinstance(node, dict | bool) else None
