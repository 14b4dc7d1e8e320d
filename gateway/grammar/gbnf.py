"""An outline as a GBNF grammar that llama.cpp, xgrammar and llguidance all read alike.

llguidance makes one token of each rule that is free of recursion, and takes the longest token
without going back. So a rule here is always a whole value, or the rest of an object from a key.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from gateway.core.request import Json
from gateway.grammar import keys, numbers, regex, strings, structure
from gateway.grammar.prune import target
from gateway.grammar.regex import EMPTY, Chars, Choice, Node, Repeat, Sequence, quantifier
from gateway.grammar.work import spend

_COMMA = '"," " "?'
_BACKSLASH = regex.text("\\")
_REST = (Repeat(strings.CHAR, 0, None), strings.QUOTE)
_LONG = 2000  # characters; llama.cpp refuses to repeat a part that holds this many groups
_MAX_CHAIN = 64  # optional properties kept in order; an engine's parser recurses on each
# xgrammar reads its vocabulary once for each letter that other keys are compared with. Past the
# first of these totals fewer letters are compared; past the second, only as keys are written.
_FEW_LETTERS, _MANY_LETTERS = 150, 1000
_PLAIN = re.compile(r"[ !#-\[\]-~]*")  # a string that JSON and GBNF both write as it is
_ANY: Json = {"anyOf": [*structure.SCALARS, structure.FREE_ARRAY, structure.FREE_OBJECT]}


def json_gbnf(outline: Json, llamacpp: bool) -> str:
    """For llama.cpp, or else for a server that may have either xgrammar or llguidance."""
    writer = _GbnfWriter(llamacpp)
    rules = {"root": writer.value(outline)}
    rules |= {name: writer.value(one) for name, one in outline.get("$defs", {}).items()}
    if writer.uses_any:
        rules["any"] = writer.value(_ANY)
    rules |= {name: body for body, name in writer.rules.items()}
    # One object as a single token would outrun another that starts with the token "{".
    # An empty rule that refers to itself keeps them all apart.
    split = not llamacpp and writer.has_rivals and (writer.uses_any or "$defs" in outline)
    lines = [f"{name} ::= {body}" for name, body in rules.items()]
    lines += ['split ::= "" | split'] if split else []
    return "\n".join(lines).replace(_SPLIT, " split" if split else "") + "\n"


_SPLIT = "\0"  # where that rule goes; no grammar holds this character otherwise
_CLOSE = '"}"' + _SPLIT


class _GbnfWriter:
    """Each method returns a GBNF expression."""

    def __init__(self, llamacpp: bool) -> None:
        self._llamacpp = llamacpp
        self._letters = 0
        self._scalars: dict[str, str] = {}
        self.rules: dict[str, str] = {}  # names by body, so that equal parts are written once
        self.uses_any = False
        self.has_rivals = False  # whether two branches of a union may open with one bracket

    def _rule(self, body: str) -> str:
        spend(1 + len(body) // 50)
        return self.rules.setdefault(body, f"r{len(self.rules)}")

    def value(self, node: Json) -> str:
        spend(3)
        if "$ref" in node:
            return target(node["$ref"])
        if "enum" in node:
            scalars, others = structure.split_enum(node)
            words = [self._words(scalars)] if scalars else []
            return self._union(others, words)
        if "anyOf" in node:
            return self._union(node["anyOf"], [])
        match node.get("type"):
            case None:
                self.uses_any = True
                return "any"
            case "object":
                return self._rule(self._object(node))
            case "array":
                return self._rule(f'"[" {self._items(node)} "]"{_SPLIT}')
            case _:
                if (key := structure.spelling(node)) not in self._scalars:
                    self._scalars[key] = self._scalar(node)
                return self._scalars[key]

    def _scalar(self, node: Json) -> str:
        if node["type"] == "string":
            return self._string(node)
        if node["type"] in structure.WORDS:
            return self.value({"enum": structure.WORDS[node["type"]]})
        return self._token(numbers.number(node))

    def _words(self, values: list[Any]) -> str:
        """Names and enums are most of a large grammar, so the plain ones need no tree."""
        if not all(isinstance(one, str) and _PLAIN.fullmatch(one) for one in values):
            return self._token(regex.either(map(strings.literal, values)))
        words = [f'"\\"{one}\\""' for one in dict.fromkeys(values)]
        spend(sum(2 + len(word) // 16 for word in words))
        return words[0] if len(words) == 1 else self._rule(f"({' | '.join(words)})")

    def _union(self, options: list[Json], words: list[str]) -> str:
        brackets = [bracket for option in options for bracket in _openers(option)]
        self.has_rivals |= len(brackets) > len(set(brackets))
        names = list(dict.fromkeys([*words, *map(self.value, options)]))
        return names[0] if len(names) == 1 else self._rule(" | ".join(names))

    def _items(self, node: Json) -> str:
        fixed = [self.value(item) for item in node.get("prefixItems", ())]
        least, most = node.get("minItems", 0), node.get("maxItems")
        after = ""
        if node["items"] is not False and most != len(fixed):
            rest = self.value(node["items"])
            fixed = fixed or [rest]
            after = _more(rest, max(least - len(fixed), 0), most and most - len(fixed))
        for place in reversed(range(len(fixed))):
            after = f"{_COMMA if place else ''} {fixed[place]} {after}".strip()
            after = after if place < least else f"({after})?"
        return after

    def _object(self, node: Json) -> str:
        """Built from its end: `rest` is the rule for one member or more, and then the brace."""
        rest = self._others(node)
        may_end = True
        for choices, needed in reversed(list(self._steps(node))):
            after = _onward(rest, may_end)
            here = f"{choices} {after}"
            rest = self._rule(here if needed or not rest else f"{here} | {rest}")
            may_end = may_end and not needed
        if not rest or node.get("maxProperties") == 0:
            return f'"{{" {_CLOSE}'
        empty = may_end and not node.get("minProperties")
        return f'"{{" ({rest} | {_CLOSE})' if empty else f'"{{" {rest}'

    def _steps(self, node: Json) -> Iterator[tuple[str, bool]]:
        """What may come at each place in an object, and whether it must."""
        named, required = structure.named(node), set(node.get("required", ()))
        for needed, names in groupby(named, required.__contains__):
            run = [(name, named[name]) for name in names]
            if not needed and len(named) - len(required) > _MAX_CHAIN:
                members = [self._member(self._words(k), v) for k, v in structure.grouped(run)]
                choice = f"({' | '.join(members)})"
                choice = self._rule(choice) if self._llamacpp else choice
                yield f"{choice} {_more(choice, 0, None)}", False
                continue
            members = [self._member(self._words([name]), one) for name, one in run]
            if needed:
                yield f" {_COMMA} ".join(members), True
            else:
                yield from ((member, False) for member in members)

    def _others(self, node: Json) -> str:
        names = list(node.get("properties", ()))
        other = self._other_key(names) if structure.is_open(node) else EMPTY
        kinds = [self._member(self._token(key), one) for key, one in structure.unnamed(node, other)]
        if not kinds or node.get("maxProperties") == 0:
            return ""
        member = f"({' | '.join(kinds)})"
        least, most = node.get("minProperties", 1), node.get("maxProperties")
        more = _more(member, 0 if names else least - 1, most and most - 1)
        return self._rule(f"{member} {more} {_CLOSE}")

    def _other_key(self, names: list[str]) -> Node:
        self._letters += sum(map(len, names))
        if self._llamacpp or self._letters > _MANY_LETTERS:
            return keys.short_other_key(names, 16)
        return keys.other_key(names, 16 if self._letters <= _FEW_LETTERS else 4)

    def _member(self, key: str, value: Json) -> str:
        return f'{key} ":" " "? {self.value(value)}'

    def _string(self, node: Json) -> str:
        """xgrammar takes a quarter of a second for each token under a count of escapable
        characters. A chain of rules is quick, and all strings share it.
        """
        least, most = node.get("minLength", 0), node.get("maxLength")
        if self._llamacpp or node.keys() & {"pattern", "format"}:
            return self._token(strings.string(node))
        assert isinstance(strings.CHAR, Choice)
        bare, escape = map(self._spell, strings.CHAR.parts)
        quote = self._spell(strings.QUOTE)
        rest = self._token(keys.REST) if most is None else quote
        for place in reversed(range(least if most is None else most)):
            spend(1)
            ways = [f"{bare} {rest}", f"{self._rule(escape)} {rest}", *[quote] * (place >= least)]
            rest = self._rule(" | ".join(ways))
        return self._rule(f"{quote} {rest}")

    def _token(self, node: Node) -> str:
        if isinstance(node, Sequence) and all(map(_is_char, node.parts)):
            return self._spell(node)
        return self._rule(self._spell(node))

    def _spell(self, node: Node) -> str:
        spend(3)
        match node:
            case Chars(ranges):
                return _quoted([node]) if _is_char(node) else _class(ranges)
            case Choice(parts):
                return f"({' | '.join(map(self._spell, parts))})"
            case Sequence(parts) if len(parts) > 2 and parts[-2:] == _REST:
                return f"{self._spell(regex.then(*parts[:-2]))} {self._token(keys.REST)}"
            case Sequence(parts):
                runs = [(plain, list(run)) for plain, run in groupby(parts, _is_char)]
                pieces = [_quoted(run) if plain else self._all(run) for plain, run in runs]
                return " ".join(pieces) if node != EMPTY else '""'
            case Repeat(Choice((Chars() as bare, Sequence() as escape)), least, most) if (
                not self._llamacpp and most != 1 and escape.parts[0] == _BACKSLASH
            ):
                return self._runs(bare, escape, least, most)
            case Repeat(part, least, most):
                body = self._spell(part)
                if not isinstance(part, Chars | Choice):
                    body = f"({body})"
                # llama.cpp multiplies a count by the groups that it repeats, and llguidance
                # loses the brackets between two repeats.
                counted = max(least, most or 0) > 1 and not isinstance(part, Chars)
                if counted or isinstance(part, Repeat) or len(body) > _LONG:
                    body = self._rule(body)
                return body + quantifier(least, most)

    def _runs(self, bare: Chars, escape: Node, least: int, most: int | None) -> str:
        """Characters as runs between escapes, for xgrammar's sake. Each run is counted alone."""
        run = self._spell(Repeat(bare, 0, most))
        escaped = f"({self._spell(escape)} {run})"
        if not least:
            return f"{run} {escaped}*"
        return f"({self._spell(Repeat(bare, least, most))} | {run} {escaped}+)"

    def _all(self, parts: list[Node]) -> str:
        return " ".join(map(self._spell, parts))


def _onward(rest: str, may_end: bool) -> str:
    if not rest:
        return _CLOSE
    return f"({_COMMA} {rest} | {_CLOSE})" if may_end else f"{_COMMA} {rest}"


def _more(item: str, least: int, most: int | None) -> str:
    return "" if most == 0 else f"({_COMMA} {item}){quantifier(least, most)}"


def _openers(node: Json) -> set[str]:
    if "enum" in node:
        return {other["type"] for other in structure.split_enum(node)[1]}
    return {node["type"]} & {"array", "object"} if "type" in node else {"array", "object"}


def _is_char(node: Node) -> bool:
    """Control characters go in classes, since the readers share no escape for them in quotes."""
    if not isinstance(node, Chars) or len(node.ranges) > 1:
        return False
    low, high = node.ranges[0]
    return low == high and chr(low).isprintable()


def _quoted(chars: list[Node]) -> str:
    spend(len(chars))
    plain = "".join(chr(char.ranges[0][0]) for char in chars if isinstance(char, Chars))
    return '"' + plain.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _class(ranges: regex.Ranges) -> str:
    written = regex.emit(Chars(ranges))
    return written if written.startswith("[") else f"[{written}]"
