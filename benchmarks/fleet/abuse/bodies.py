"""What the abusive inputs are made of."""

from collections.abc import Callable
from functools import cache
from itertools import count

import orjson

from benchmarks import fast_backend
from benchmarks.load import prose
from benchmarks.tgi import MODEL
from gateway.core.request import Json

Body = Callable[[], bytes]
serial = count()


def fixed(**fields: object) -> Body:
    return cache(lambda: orjson.dumps({"model": MODEL} | fields))


def saying(text: str) -> list[Json]:
    return [{"role": "user", "content": text}]


def fresh(make: Callable[[], Json]) -> Body:
    """Each body differs from the last, so that neither the cache nor a flight answers it."""
    rest = cache(lambda: orjson.dumps({"model": MODEL} | make())[1:])
    return lambda: b'{"user":"%d",%s' % (next(serial), rest())


def ordinary(text: str = "", **fields: object) -> Json:
    return {"messages": saying(fast_backend.order(1, 0, False) + text), "max_tokens": 8} | fields


def strict_tool(name: str, properties: Json) -> Json:
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    parameters = schema | {"additionalProperties": False}
    return {
        "type": "function",
        "function": {"name": name, "strict": True, "parameters": parameters},
    }


def ordinary_tools(tools: int) -> Json:
    def properties(tool: int) -> Json:
        return {
            f"path{tool}": {"type": "string", "description": prose(120)},
            "limit": {"type": "integer", "minimum": 1},
            "mode": {"type": "string", "enum": ["read", "write"]},
            "tags": {"type": "array", "items": {"type": "string"}},
        }

    return ordinary(tools=[strict_tool(f"tool{one}", properties(one)) for one in range(tools)])


def history(size: int) -> Json:
    turns = [{"role": role, "content": prose(1000)} for role in ("assistant", "user")]
    body = ordinary()
    return body | {"messages": body["messages"] + turns * (size // 2000)}
