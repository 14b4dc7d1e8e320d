"""The tiers' tables name real tests, and thinning the matrix of engines loses no case."""

import re
from dataclasses import dataclass
from itertools import product
from types import SimpleNamespace

import pytest

from tests.support import tiers
from tests.support.backends.engines import ENGINES
from tests.support.gateway import REPOSITORY

TABLES = ["NEEDS_MORE", "SLOW", "KEPT", "ONE_CASE", "ENGINE_MATTERS", "FAST", "NOT_FAST"]
SCRIPTS = [["a"], ["b"], ["c"]]


@dataclass(eq=False)
class Item:
    nodeid: str
    callspec: SimpleNamespace


def chosen(tier, file):
    items = [
        Item(
            f"tests/{file}::test_it[{engine}-{stream}-{script}]",
            SimpleNamespace(params={"engine": engine, "stream": stream, "script": script}),
        )
        for engine, stream, script in product(ENGINES, [False, True], SCRIPTS)
    ]
    return [item.callspec.params for item in tiers.select(tier, items)]


def names_in(path):
    """Methods may be inherited, so each class is given all of its file's."""
    source, file = path.read_text(), path.relative_to(REPOSITORY / "tests").as_posix()
    functions = re.findall(r"(?m)^(?:async )?def (test_\w+)", source)
    classes = re.findall(r"(?m)^class (Test\w+)", source)
    methods = map("::".join, product(classes, re.findall(r"(?m)^ +def (test_\w+)", source)))
    return [f"{file}::{name}" for name in (*functions, *methods)]


@pytest.mark.parametrize("table", TABLES)
def test_every_name_stands_for_a_test(table):
    tests = [name for path in REPOSITORY.glob("tests/*/test_*.py") for name in names_in(path)]
    for name in getattr(tiers, table):
        assert any(tiers.is_named(test, [name]) for test in tests), name


@pytest.mark.parametrize(
    ("tier", "file"), [("default", "api/test_new.py"), ("fast", "api/test_contract_text.py")]
)
def test_each_case_runs_on_one_engine(tier, file):
    cases = sorted((one["stream"], one["script"]) for one in chosen(tier, file))
    assert cases == list(product([False, True], SCRIPTS))


def test_where_the_engine_matters_each_runs_streamed_and_not():
    kept = chosen("default", "api/test_contract_text.py")
    assert {(one["engine"], one["stream"]) for one in kept} == {*product(ENGINES, [False, True])}
    assert len({(one["stream"], *one["script"]) for one in kept}) == 2 * len(SCRIPTS)
