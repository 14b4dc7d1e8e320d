"""An outline without the parts that no value fits, in which a model would be stuck."""

from typing import Literal

from gateway.core.request import Json
from gateway.grammar.work import spend

Part = Json | Literal[False]


def target(ref: str) -> str:
    return ref.rpartition("/")[2]


def pruned(root: Part, definitions: dict[str, Part]) -> Json:
    """If nothing fits the root either, it is left free, and the check refuses every answer."""
    alive: set[str] = set()
    while True:
        known = len(alive)
        for name in reversed(definitions):  # a definition mostly uses later ones
            if name not in alive and _prune(definitions[name], alive) is not False:
                alive.add(name)
        if len(alive) == known:
            break
    top = _prune(root, alive) or {}
    kept = {name: _prune(one, alive) for name, one in definitions.items() if name in alive}
    return {"$defs": kept} | top if kept and top else top


def _prune(node: Part, alive: set[str]) -> Part:
    spend(2)
    if node is False:
        return False
    if "$ref" in node:
        return node if target(node["$ref"]) in alive else False
    if "anyOf" in node:
        options = [one for option in node["anyOf"] if (one := _prune(option, alive)) is not False]
        return {"anyOf": options} if len(options) > 1 else options[0] if options else False
    if node.get("type") == "object":
        return _object(node, alive)
    return _array(node, alive) if node.get("type") == "array" else node


def _object(node: Json, alive: set[str]) -> Part:
    kept: Json = node | {"additionalProperties": _prune(node["additionalProperties"], alive)}
    for key in node.keys() & {"properties", "patternProperties"}:
        kept[key] = {name: _prune(one, alive) for name, one in node[key].items()}
    named = kept.get("properties", {})
    if any(named[name] is False for name in node.get("required", ())):
        return False
    others = [kept["additionalProperties"], *kept.get("patternProperties", {}).values()]
    possible = sum(one is not False for one in named.values())
    closed = all(one is False for one in others)
    return False if closed and possible < node.get("minProperties", 0) else kept


def _array(node: Json, alive: set[str]) -> Part:
    fixed = [_prune(item, alive) for item in node.get("prefixItems", ())]
    rest = _prune(node["items"], alive)
    if False in fixed:
        fixed, rest = fixed[: fixed.index(False)], False
    if rest is False and len(fixed) < node.get("minItems", 0):
        return False
    kept = {key: value for key, value in node.items() if key != "prefixItems"} | {"items": rest}
    return kept | ({"prefixItems": fixed} if fixed else {})
