"""Each engine is recognised from its URL alone, and the docs say what it can do."""

from functools import partial

import pytest

from gateway.config.settings import ModelOptions
from gateway.upstream.dialects import DIALECTS
from gateway.upstream.replica import Replica
from scripts.generate_docs import BLOCK, DOCS, GENERATORS, column, regenerated
from tests.support.backends.engines import ENGINES
from tests.support.backends.ollama import Ollama
from tests.support.backends.sglang import SGLang
from tests.support.backends.vllm import Vllm


async def checked(backend, **settings):
    replica = Replica(backend.url, ModelOptions(backends=[backend.url], **settings))
    await replica.check()
    return replica


def test_the_contract_tests_cover_every_dialect():
    covered = set()
    for make in ENGINES.values():
        with make()[0] as backend:
            covered.add(backend.dialect)
    assert covered == set(DIALECTS)


async def test_only_its_own_dialect_recognises_an_engine(engine):
    with ENGINES[engine]()[0] as backend:
        assert (await checked(backend)).dialect.name == backend.dialect
        for name in DIALECTS.keys() - {backend.dialect}:
            assert f"not answer like {name}" in (await checked(backend, dialect=name)).problem
        assert backend.calls == []


@pytest.mark.parametrize(
    ("make", "settings", "advice"),
    [
        (partial(Ollama, names=("a:latest", "b:7b")), {}, "backend_model to one of: a, b:7b"),
        (partial(Ollama, names=("a:1b", "b:7b")), {"name": "c"}, "several models"),
        (partial(Ollama, names=()), {}, "has no model"),
        (partial(Ollama, "0.12.10"), {}, "Upgrade"),
        (Ollama, {"backend_model": "nope"}, "no model 'nope'. Set backend_model to one of: tiny"),
        (Vllm, {"backend_model": "nope"}, "no model 'nope'. Set backend_model to one of: tiny"),
        (SGLang, {"backend_model": "nope"}, "no model 'nope'. Set backend_model to one of: tiny"),
        (partial(Vllm, token="sesame"), {}, "backend_token"),
    ],
)
async def test_a_backend_that_cannot_be_used_says_what_to_set(make, settings, advice):
    with make() as backend:
        assert advice in (await checked(backend, **settings)).problem


def test_the_table_names_the_version_that_changed_a_capability():
    assert column("tgi")["Regex formats"] == "forwarded (refused before 1.4.1)"
    assert column("ollama")["Regex formats"] == "refused"


def test_generated_docs_are_fresh():
    pages = {path.name: path.read_text(encoding="utf-8") for path in DOCS.glob("*.md")}
    assert {block[2] for page in pages.values() for block in BLOCK.finditer(page)} == {*GENERATORS}
    stale = [name for name, page in pages.items() if regenerated(page) != page]
    assert not stale, "run scripts/generate_docs.py"
