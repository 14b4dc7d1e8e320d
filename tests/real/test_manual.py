"""The manual's examples run, and its links lead somewhere."""

import json
import re
import shlex
import subprocess
import sys
from hashlib import sha256

import pytest

from gateway.config.sources import load_settings
from gateway.core.errors import STATUS
from tests.support.commands import run_command
from tests.support.gateway import REPOSITORY, run_gateway
from tests.support.programs import program

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
# These have tests of their own, with a cluster, a harness and a shell.
GENERAL = [page for page in PAGES if page.stem not in ("deployment", "evaluation", "runbook")]
# The examples of these need other models than the default one.
FOR_CHAT = [page for page in GENERAL if page.stem not in ("vectors", "images")]
ADDRESS = "http://127.0.0.1:8000"


def blocks(language, pages=GENERAL):
    pattern = re.compile(rf"(?ms)^```{language}\n(.*?)^```")
    return [block for page in pages for block in pattern.findall(page.read_text())]


def commands(start, pages=GENERAL):
    lines = "".join(blocks("sh", pages)).replace("\\\n", "").splitlines()
    found = [shlex.split(line, comments=True) for line in lines if line.startswith(start)]
    assert found
    return found


@pytest.fixture(scope="module")
def local(real_model):
    with run_gateway("--local") as gateway:
        yield gateway


@pytest.mark.parametrize("words", commands("curl ", FOR_CHAT), ids=" ".join)
def test_curl_lines(local, words):
    arguments = [word.replace(ADDRESS, local.url) for word in words[1:]]
    reply = subprocess.check_output([program("curl"), "--fail-with-body", "-s", *arguments])
    assert json.loads(reply.rpartition(b"\r\n\r\n")[2])


@pytest.mark.parametrize("code", blocks("python", FOR_CHAT), ids=lambda code: code.splitlines()[-1])
def test_python_examples(local, code):
    code = code.replace(ADDRESS, local.url)
    assert re.search("8|Oslo", subprocess.check_output([sys.executable, "-c", code], text=True))


@pytest.mark.parametrize("words", commands("gateway serve --backend"), ids=" ".join)
def test_serve_lines_are_valid(real_model, words):
    result = run_command("check", *words[2:])
    assert result.exit_code == 0, result.stderr


@pytest.mark.parametrize("text", blocks("yaml"), ids=lambda text: text.splitlines()[1])
def test_settings_files_are_valid(tmp_path, text):
    (tmp_path / "gateway.yaml").write_text(text)
    secrets = {name: sha256(name.encode()).hexdigest() for name in re.findall(r"\$\{(\w+)\}", text)}
    flags = {} if "backends" in text else {"backends": ["tgi"]}
    assert load_settings(flags, str(tmp_path / "gateway.yaml"), secrets).served_models()


def test_the_error_table_has_every_code_with_its_status():
    rows = re.findall(r"(?m)^\| (\d{3}) \| (.*?) \|", (REPOSITORY / "docs/api.md").read_text())
    listed = {code: int(status) for status, cell in rows for code in re.findall(r"\w+", cell)}
    assert listed == STATUS


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            slugs = [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]
            assert anchor in slugs, f"{path}#{anchor}"
