"""The JSON numbers between two bounds, as a regex tree."""

from dataclasses import dataclass
from decimal import Decimal
from math import inf

from gateway.core.request import Json
from gateway.grammar.regex import EMPTY, Chars, Node, Repeat, either, maybe, parse, text, then
from gateway.grammar.work import spend

MAX_DIGITS = 20  # before the point, and after it: a 64-bit integer has no more

_DIGIT = Chars(((48, 57),))


@dataclass(frozen=True, slots=True)
class _End:
    """One end of a range that lies at or above zero."""

    whole: int
    fraction: str = ""  # its digits, without zeros at the end
    strict: bool = False

    @classmethod
    def at(cls, value: float, strict: bool) -> "_End":
        whole, _, fraction = format(Decimal(repr(abs(value))), "f").partition(".")
        return cls(int(whole), fraction.rstrip("0"), strict)

    def next(self) -> "_End":
        return _End(self.whole, self.fraction[1:], self.strict)


_ZERO = _End(0)


def number(node: Json, digits: int | None = MAX_DIGITS) -> Node:
    """`digits` bounds each run of digits that the bounds do not, so that a number must end."""
    low = max(node.get("minimum", -inf), node.get("exclusiveMinimum", -inf))
    high = min(node.get("maximum", inf), node.get("exclusiveMaximum", inf))
    bottom = None if low == -inf else _End.at(low, "exclusiveMinimum" in node)
    top = None if high == inf else _End.at(high, "exclusiveMaximum" in node)
    speller = _Speller(digits, node["type"] == "integer")
    if bottom is None and top is None:
        return then(maybe(text("-")), speller.unbounded())
    options = []
    if high > 0 or (high == 0 and "maximum" in node):
        options.append(speller.between(bottom if bottom and low >= 0 else _ZERO, top))
    if low < 0:
        nearest = top if top and high < 0 else _End(0, strict=True)
        options.append(then(text("-"), speller.between(nearest, bottom)))
    return either(options)


def _digit(low: int, high: int) -> Node:
    return Chars(((48 + low, 48 + high),))


def _run(least: int, most: int | None) -> Node:
    return EMPTY if most == 0 else Repeat(_DIGIT, least, most)


def _same_length(low: str, high: str) -> Node:
    if not low:
        return EMPTY
    spend(5)
    first, last, rest = int(low[0]), int(high[0]), len(low) - 1
    if first == last:
        return then(text(low[0]), _same_length(low[1:], high[1:]))
    options = []
    if low[1:] != "0" * rest:
        options.append(_same_length(low, low[0] + "9" * rest))
        first += 1
    if high[1:] != "9" * rest:
        options.append(_same_length(high[0] + "0" * rest, high))
        last -= 1
    if first <= last:
        options.append(then(_digit(first, last), _run(rest, rest)))
    return either(options)


class _Speller:
    def __init__(self, digits: int | None, whole: bool) -> None:
        self._digits = digits
        self._whole = whole
        self._fraction = maybe(then(text("."), _run(1, digits)))

    def unbounded(self) -> Node:
        exponent = maybe(then(parse("[eE][+-]?"), _run(1, self._digits and 3)))
        whole = self._integers(0, None)
        return whole if self._whole else then(whole, self._fraction, exponent)

    def between(self, low: _End, high: _End | None) -> Node:
        if self._whole:
            return self._integers(low.whole + low.strict, high.whole if high else None)
        if low == _ZERO and high is None:
            return self.unbounded()
        if high and high.whole == low.whole:
            return either(self._at(low.whole, low, high))
        plain = low.fraction == "" and not low.strict
        options = [] if plain else self._at(low.whole, low, None)
        first = low.whole + (not plain)
        if high is None or first < high.whole:
            last = high.whole - 1 if high else None
            options.append(then(self._integers(first, last), self._fraction))
        options += self._at(high.whole, _ZERO, high) if high else []
        # An exponent is allowed where every number that it can give is in range.
        powers = ["-0?[1-9][0-9]?"] if (low.whole, low.fraction) == (0, "") else []
        powers += [r"\+?[0-9]{1,2}"] if high is None and first <= 1 else []
        if powers:
            options.append(then(_digit(1, 9), self._fraction, parse(f"[eE]({'|'.join(powers)})")))
        return either(options)

    def _integers(self, low: int, high: int | None) -> Node:
        """Those as short as `low`, those as long as `high`, and every length between."""
        shortest = len(str(low))
        if high is not None and len(str(high)) == shortest:
            return _same_length(str(low), str(high))
        if low <= 1:
            options, least = [text("0")] * (low == 0), 0
        else:
            options, least = [_same_length(str(low), "9" * shortest)], shortest
        most = self._digits and self._digits - 1
        if high is not None:
            most = len(str(high)) - 2
            options.append(_same_length(str(10 ** (most + 1)), str(high)))
        if most is None or least <= most:
            options.append(then(_digit(1, 9), _run(least, most)))
        return either(options)

    def _at(self, whole: int, low: _End, high: _End | None) -> list[Node]:
        """The numbers with this whole part whose fraction lies between those of the ends."""
        endings = [then(text("."), more) for more in self._more(low, high)]
        endings += [EMPTY] if _may_end(low, high) else []
        return [then(text(str(whole)), either(endings))] if endings else []

    def _more(self, low: _End, high: _End | None) -> list[Node]:
        """Fractions of one digit or more."""
        spend(20)
        if high and not high.fraction:
            return [Repeat(text("0"), 1, self._digits)] if _may_end(low, high) else []
        if high is None and not low.fraction:
            some = then(Repeat(text("0"), 0, self._digits), _digit(1, 9), _run(0, self._digits))
            return [some if low.strict else _run(1, self._digits)]
        first, last = int(low.fraction[:1] or 0), int(high.fraction[0]) if high else 10
        if high and first == last:
            return self._after(first, low.next(), high.next())
        options = self._after(first, low.next(), None)
        if first + 1 < last:
            options.append(then(_digit(first + 1, last - 1), _run(0, self._digits)))
        return options + (self._after(last, _ZERO, high.next()) if high else [])

    def _after(self, digit: int, low: _End, high: _End | None) -> list[Node]:
        endings = self._more(low, high) + ([EMPTY] if _may_end(low, high) else [])
        return [then(_digit(digit, digit), either(endings))] if endings else []


def _may_end(low: _End, high: _End | None) -> bool:
    """Whether a fraction of zero is in range."""
    return not (low.fraction or low.strict or (high and high.strict and not high.fraction))
