"""Counts for one engine over schemas and their instances."""

import sys
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

from benchmarks.grammars.engines import Writable, tgi
from benchmarks.grammars.spelling import spellings
from gateway import grammar
from gateway.core.errors import GatewayError
from gateway.core.request import Format
from gateway.grammar import shapes
from gateway.grammar.check import root_types
from gateway.grammar.regex import emit
from gateway.grammar.tgi import shortened


def measure(engine: Callable[[Format], Writable], case: dict[str, Any]) -> Counter[str]:
    """`case` has a `schema`, and `tests` that each have `data` and say whether it is `valid`."""
    counts = Counter(schemas=1)
    format = Format(schema=case["schema"])
    try:
        grammar.compile_check(format)
        outline = grammar.outline(format)
        writable = engine(format)
    except GatewayError:
        return counts
    except ImportError:
        raise
    except Exception as error:  # each compiler has errors of its own
        print(f"{engine.__name__}: {error!r:.300}", file=sys.stderr)
        counts["failed"] += 1
        writable = None
    counts["accepted"] += 1
    if writable and engine is tgi and goes_as_any_object(format):
        counts["any object"] += 1
    for test in case.get("tests", ()):
        written = writable and any(map(writable, spellings(test["data"], outline)))
        if test["valid"]:
            counts.update(valid=1, written=int(bool(written)))
        else:
            counts.update(invalid=1, ruled_out=int(bool(writable) and not written))
    return counts


def goes_as_any_object(format: Format) -> bool:
    """Whether TGI's regex allows an object and binds nothing inside it."""
    kinds = root_types(grammar.outline(format))
    if "object" not in kinds:
        return False
    return grammar.tgi_regex(format) in _free_regexes(kinds)


@cache
def _free_regexes(kinds: frozenset[str]) -> set[str]:
    free = (shapes.free("object", 1), shapes.free("object", 2), shapes.anything())
    rough = (shapes.of_types(kinds, depth) for depth in range(1, 13))
    trees = (*free, *rough)
    return {shortened(emit(one)) for one in (*trees, *map(shapes.rough_escapes, trees))}
