"""The shape of the code: the pipeline's one seam, no circles, and the internals that are used."""

import graphlib
import re
import subprocess
import tomllib
from importlib.metadata import version

import grimp
import httpx
import pytest
from packaging.requirements import Requirement

from gateway import app
from gateway.config.sources import settings_from
from gateway.core.events import Delta, Finish
from gateway.core.generator import Extent
from gateway.core.messages import Text
from gateway.core.request import Sampling
from tests.support.gateway import REPOSITORY
from tests.support.programs import program
from tests.support.served import CHAT, user


class Parrot:
    """A `Generator` with no prompt, tokens or engine. It repeats the last message."""

    name, is_ready, is_connecting, places = "parrot", True, False, None

    def __init__(self, *given, **named):
        pass

    def prepare(self, request, caller, meter):
        return Repetition(request.input.messages[-1].text)


class Repetition:
    sampling, ignored, adjusted, fingerprint = Sampling(), (), (), "parrot"
    may_adjust = False

    def __init__(self, text):
        self.prompts = [text]

    async def start(self, grammar):
        pass

    def extent(self, index):
        return Extent()

    async def write(self, attempt):
        yield Delta(attempt.index, [Text(self.prompts[0])], finish=Finish("eos", 2, 3))


async def test_another_kind_of_generator_gets_the_whole_pipeline(monkeypatch):
    monkeypatch.setattr(app, "RawGenerator", Parrot)
    gateway = app.Gateway(settings_from({"backend": "http://unused.test"}, {}))
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(gateway), base_url="http://a"
    ) as http:
        body = {"messages": [user("{}")], "n": 2, "response_format": {"type": "json_object"}}
        miss, hit = [await http.post(CHAT, json=body) for _ in range(2)]
        assert [one["message"]["content"] for one in hit.json()["choices"]] == ["{}", "{}"]
        assert (hit.headers["x-cache"], miss.json()["usage"]["total_tokens"]) == ("hit", 8)
        refused = await http.post(CHAT, json=body | {"messages": [user("prose")]})
        assert refused.json()["error"]["code"] == "format_violation"
        assert (await http.post("/tokenize", json={"prompt": "Hi"})).status_code == 400


def test_no_modules_import_each_other_in_a_circle():
    """Imports for type checking count too."""
    graph = grimp.build_graph("gateway", cache_dir=None)
    imports = {one: graph.find_modules_directly_imported_by(one) for one in graph.modules}
    assert "gateway.core.request" in imports["gateway.cache.key"]
    graphlib.TopologicalSorter(imports).prepare()


def test_below_the_wire_formats_a_requests_payload_is_only_hashed():
    """For the cache key, and to recognise the repeat of a request that kills replicas."""
    package = REPOSITORY / "gateway"
    sources = sorted({*package.rglob("*.py")} - {*package.glob("api/**/*.py")})
    readers = [path.name for path in sources if re.search(r"request\.payload", path.read_text())]
    assert readers == ["key.py", "generation.py", "failover.py"]


def test_uvicorn_is_capped_at_the_release_whose_internals_are_tested():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    (wanted,) = [Requirement(one) for one in project["dependencies"] if one.startswith("uvicorn")]
    major, minor = map(int, version("uvicorn").split(".")[:2])
    assert f"{major}.{minor}.99" in wanted.specifier
    assert f"{major}.{minor + 1}" not in wanted.specifier


# Loads the one module that uses `re._parser`. Beside the standard library it needs only `spend`.
PARSE = """
import runpy, sys, types
sys.modules["gateway.grammar.work"] = types.SimpleNamespace(spend=lambda *steps: None)
regex = runpy.run_path("gateway/grammar/regex.py", run_name="regex")
for pattern in sys.argv[1:]:
    try:
        print(regex["emit"](regex["parse"](pattern)))
    except regex["Refusal"] as refusal:
        print(str(refusal).split(" is ")[0])
"""
PARSED = {
    r"^(?:ab|c)+?\Z": "(ab|c)+",
    r"[^\d_x-z]{2,}.": r"[^0-9_x-z]{2,}[^\x0A]",
    r"(?i:k)(?P<n>\s){,3}": r"[Kk][\x09-\x0D\x20]{0,3}",
    r"[^a]|": "[^a]?",
    r"a\b": r"a word boundary (\b, \B) or an anchor (^, $) inside the pattern",
    r"(?=a)a": "a lookahead or lookbehind",
    r"a(?!)": "a lookahead or lookbehind",
    r"(a)\1": "a backreference",
    r"(a)(?(1)b)": "a conditional group",
    r"(?>a)": "an atomic group",
    r"a++": "a possessive repeat",
}


@pytest.mark.parametrize("python", ["python3.11", "python3.12", "python3.13", "python3.14"])
def test_each_python_parses_a_regex_alike(python):
    """`re._parser` is private, and no library gives the tree of Python's own syntax."""
    command = [program(python), "-I", "-c", PARSE, *PARSED]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.stdout.splitlines() == list(PARSED.values()), done.stderr
