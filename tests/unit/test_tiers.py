"""The tiers' tables name real tests, and thinning the matrix of engines loses no case."""

import re
from dataclasses import dataclass
from itertools import product
from types import SimpleNamespace

import pytest

from tests.support import tiers
from tests.support.backends.engines import ENGINES
from tests.support.gateway import REPOSITORY

TABLES = ["NEEDS_MORE", "SLOW", "KEPT", "ENGINE_MATTERS", "FAST"]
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


def test_every_name_stands_for_a_test():
    folder = REPOSITORY / "tests"
    tests = [
        f"{path.relative_to(folder).as_posix()}::{name}"
        for path in folder.rglob("test_*.py")
        for name in re.findall(r"(?m)^(?:async def|def|class) ([Tt]est\w+)", path.read_text())
    ]
    names = [name for table in TABLES for name in getattr(tiers, table)]
    assert [name for name in names if not any(tiers.is_named(t, [name]) for t in tests)] == []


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
