"""An outline as a schema that llama.cpp's converter survives, for engines that take no grammar.

Ollama 0.24 crashes on much that is valid, and llama.cpp drops the whole constraint with a 200.
"""

import re

from gateway.core.request import Json
from gateway.grammar import regex, strings, structure
from gateway.grammar.work import spend

_MAX_BOUND = 2**31 - 2  # older llama.cpp reads bounds as 32-bit integers
# Beside other keys, the converter writes names into classes without escaping them.
_SAFE_NAME = re.compile(r"[\w $@#%&*+./:<=>?!()|~,;'{}-]*", re.ASCII)
_MAX_LETTERS = 1900  # each makes a rule, and it drops a grammar that repeats 2,000

# llama.cpp b9222 reads {} as "any object".
_ANY: Json = {"anyOf": [*structure.SCALARS, {"type": "array"}, {"type": "object"}]}


def plain_schema(outline: Json, detailed: bool) -> Json:
    """If not `detailed`, an object has only its properties and a format is left to the engine,
    which makes a far smaller grammar.
    """
    writer = _SchemaWriter(detailed)
    definitions = {name: writer.value(one) for name, one in outline.get("$defs", {}).items()}
    return ({"$defs": definitions} if definitions else {}) | writer.value(outline)


class _SchemaWriter:
    def __init__(self, detailed: bool) -> None:
        self._detailed = detailed

    def value(self, node: Json) -> Json:
        spend(4 + len(node.get("enum", ())) // 4)
        if key := next((key for key in ("$ref", "enum") if key in node), None):
            return {key: node[key]}
        if "anyOf" in node:
            return self._either(node["anyOf"])
        match node.get("type"):
            case None:
                return _ANY
            case "object":
                return {"type": "object"} | self._object(node)
            case "array":
                return self._array(node)
            case "string":
                return {"type": "string"} | _string(node, self._detailed)
            case kind:
                bounds = {key: n for key, n in node.items() if key.endswith("imum")}
                return {"type": kind} | {k: n for k, n in bounds.items() if abs(n) <= _MAX_BOUND}

    def _either(self, options: list[Json]) -> Json:
        values = [self.value(option) for option in options]
        return _ANY if _ANY in values else {"anyOf": values} if len(values) > 1 else values[0]

    def _object(self, node: Json) -> Json:
        named = structure.named(node)
        if "" in named or "$ref" in named:  # llama.cpp b9222 takes these for the root and a $ref
            return {}
        others = [node["additionalProperties"], *node.get("patternProperties", {}).values()]
        others = [one for one in others if one is not False]
        letters = "".join(named)
        safe = len(letters) <= _MAX_LETTERS and _SAFE_NAME.fullmatch(letters)
        if named and not (self._detailed and safe):
            others = []
        extra = self._either(others) if others else False
        if not named and extra == _ANY:
            return {}
        kept: Json = {"properties": {name: self.value(one) for name, one in named.items()}}
        kept |= {"required": node["required"]} if "required" in node else {}
        return kept | {"additionalProperties": True if extra == _ANY else extra}

    def _array(self, node: Json) -> Json:
        """The converter knows only a tuple of one length, and a list of one kind."""
        fixed, rest = node.get("prefixItems", []), node["items"]
        least = node.get("minItems", 0)
        options: list[Json] = []
        if fixed or rest is False:
            lengths = range(least, len(fixed) + 1)
            nested = any(
                "prefixItems" in structure.spelling(item) for item in fixed
            )  # copies would multiply
            options = [self._tuple(fixed[:n]) for n in (lengths[-1:] if nested else lengths)]
            least = max(least, len(fixed) + 1)
        if rest is not False:
            counts = {"minItems": least} if least else {}
            counts |= {"maxItems": node["maxItems"]} if "maxItems" in node else {}
            options.append({"items": _ANY if fixed else self.value(rest)} | counts)
        options = [{"type": "array"} | option for option in options]
        return {"anyOf": options} if len(options) > 1 else options[0]

    def _tuple(self, fixed: list[Json]) -> Json:
        if not fixed:
            return {"items": _ANY, "maxItems": 0}
        counts = {"minItems": len(fixed), "maxItems": len(fixed)}
        return {"prefixItems": [self.value(item) for item in fixed]} | counts


def _string(node: Json, detailed: bool) -> Json:
    """The converter puts a pattern between quotes as it is, so it must match the escaped text."""
    if not detailed and node.get("format") in strings.SHAPES:
        return {"format": node["format"]}
    if not detailed:
        node = {key: value for key, value in node.items() if key != "format"}
    if node.keys() & {"pattern", "format"} and (pattern := regex.emit(strings.contents(node))):
        return {"pattern": f"^{pattern}$"}
    return {key: node[key] for key in ("minLength", "maxLength") if key in node}
