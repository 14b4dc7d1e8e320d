"""One request's budget for the checks of all its formats and tools, judged before any is built."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import orjson

from gateway.core.checkpoint import checkpoint
from gateway.core.errors import GatewayError, invalid
from gateway.core.request import Format
from gateway.grammar import lenient
from gateway.grammar.check import Validator
from gateway.grammar.memory import remembered
from gateway.grammar.regex import Refusal
from gateway.grammar.schema import Blueprint, load
from gateway.grammar.work import Exhausted, Meter, spend

MAX_CHARACTERS = 4 << 20
MAX_VALUES = 150_000
MAX_BYTES = 32 << 20  # of validators and patterns; the time to compile them goes with this
_BYTES_WITH_PATTERNS = MAX_BYTES * 3 // 4  # past it, tools that are not strict lose theirs
_READING_STEPS = 800_000
_REPAIR_STEPS, _STEPS_FOR_A_REPAIR = 600_000, 200_000
_PATTERN_BYTES_FOR_A_REPAIR = 4 << 20
_ADVICE = (
    "Send fewer strict tools, or set strict to false on some; in patterns, write + and a "
    "maxLength in place of a count such as \\p{L}{1,30}."
)


@contextmanager
def refusals(format: Format, name: str | None = None) -> Iterator[None]:
    """`name` is that of the function whose arguments the format describes."""
    try:
        yield
    except (Refusal, RecursionError) as error:
        kind = "JSON schema" if format.regex is None else "regex"
        kind += f" of {name}" if name else ""
        reason = str(error) if isinstance(error, Refusal) else "it nests too deep"
        message = f"The {kind} cannot be used: {reason}.".encode(errors="replace").decode()
        raise invalid(format.param, message) from None


def text_of(format: Format) -> str:
    try:
        return orjson.dumps(format.schema).decode()
    except orjson.JSONEncodeError:  # a huge integer, a lone surrogate, or deep nesting
        return json.dumps(format.schema, separators=(",", ":"))


class Budget:
    """`require` comes first, and tools that are not strict then `afford` what it leaves."""

    def __init__(self) -> None:
        self._characters = 0
        self._values = 0
        self._patterns: set[str] = set()
        self._reading, self._repairing = Meter(_READING_STEPS), Meter(_REPAIR_STEPS)
        self.validators: dict[str, Validator] = {}  # by their schemas' text
        self.held_bytes = 0

    def _count(self, text: str) -> bool:
        """Whether there is room to read this schema too."""
        checkpoint()
        characters = self._characters + len(text)
        values = self._values + text.count(",") + text.count("{") + text.count("[")
        if characters > MAX_CHARACTERS or values > MAX_VALUES:
            return False
        self._characters, self._values = characters, values
        return True

    def _reserve(self, text: str, limit: int = MAX_BYTES) -> bool:
        """Whether there is room to compile this schema too. Refuses one that cannot be used."""
        spend(1)
        size, patterns = _needs(text)
        size += sum(one for pattern, one in patterns.items() if pattern not in self._patterns)
        if self.held_bytes + size > limit:
            return False
        self.held_bytes += size
        self._patterns.update(patterns)
        return True

    def require(self, schemas: list[tuple[str | None, Format]]) -> list[str]:
        """The text of each schema, all of which must be enforced in full."""
        texts = []
        for name, format in schemas:
            with refusals(format, name):
                texts.append(text := text_of(format))
                if not self._count(text):
                    load(text)  # one that is too long by itself has a message of its own
                    raise _over(format, f"{MAX_CHARACTERS:,} characters or {MAX_VALUES:,} values")
        for (name, format), text in zip(schemas, texts, strict=True):
            with refusals(format, name), self._reading, suppress(Exhausted):
                if self._reserve(text):
                    continue
            raise _over(format, f"{MAX_BYTES >> 20} MiB once compiled, or too slow to compile")
        for (name, format), text in zip(schemas, texts, strict=True):
            with refusals(format, name):
                self.validators[text] = validator(text)
        return texts

    def afford(self, format: Format) -> str:
        """The text of as much of a tool's schema as can be enforced with what is left."""
        if text := self._affordable(format):
            return text
        self.validators[lenient.ANY_OBJECT] = validator(lenient.ANY_OBJECT)
        return lenient.ANY_OBJECT

    def _affordable(self, format: Format) -> str | None:
        with suppress(Refusal, RecursionError, Exhausted):
            if not self._count(text := text_of(format)):
                return None
            with self._reading, suppress(Refusal, Exhausted):
                if self._take(text, _BYTES_WITH_PATTERNS):
                    return text
            with self._repairing:
                spend(1)
                if self.held_bytes + _PATTERN_BYTES_FOR_A_REPAIR <= _BYTES_WITH_PATTERNS:
                    repaired = _repaired(text, _PATTERN_BYTES_FOR_A_REPAIR)
                else:
                    repaired = _repaired(text, 0)
                if repaired and self._take(repaired, MAX_BYTES):
                    return repaired
        return None

    def _take(self, text: str, limit: int) -> bool:
        """What fails to compile stays reserved, since trying took as long."""
        if not self._reserve(text, limit):
            return False
        with Meter():  # it has been paid for in bytes
            self.validators[text] = validator(text)
        return True


def _over(format: Format, limit: str) -> GatewayError:
    message = f"The request's schemas are too large together: over {limit}. {_ADVICE}"
    return invalid(format.param, message)


@remembered
def _needs(text: str) -> tuple[int, dict[str, int]]:
    blueprint = Blueprint(text)
    return blueprint.held_bytes, blueprint.pattern_bytes


@remembered
def _repaired(text: str, pattern_bytes: int) -> str | None:
    with Meter(_STEPS_FOR_A_REPAIR) as meter:
        try:
            spend(len(text) // 20)
            repaired = lenient.enforceable(text, pattern_bytes)
        except (Refusal, RecursionError, Exhausted):
            repaired = None
    spend(meter.spent)
    return repaired


@remembered
def validator(text: str) -> Validator:
    return Validator(text)
