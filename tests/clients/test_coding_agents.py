"""The real Claude Code, Codex and opencode finish a task, on real templates."""

import json
import secrets

import pytest

from tests.clients.agents import ClaudeCode, Codex, CodexWithPatches, Opencode
from tests.clients.model import DONE, TASK, TEMPLATES, Worker, real_model
from tests.clients.sandbox import Sandbox
from tests.support.backends.tgi import Tgi
from tests.support.served import serve

SMALL, LARGE = 32_768, 131_072
AGENTS = {"claude": ClaudeCode(), "codex": Codex(), "opencode": Opencode()}
FILLER = "This line of the note says nothing that matters, and only takes up room.\n"


def work(home, agent, template, context, notes, lines, knows_context=False, **settings):
    """Has the agent do the task. Gives the model, and the code of each error that it was sent."""
    backend = Tgi(model=real_model(template), context=context)
    with serve(
        backend, "--name", "coder", cache="deterministic", log_format="json", **settings
    ) as served:
        sandbox = Sandbox(home, served.gateway)
        codes = [f"code{number}={secrets.token_hex(4)}" for number in range(notes)]
        for number, code in enumerate(codes):
            sandbox.write(f"project/note{number}.txt", f"{code}\n{FILLER * lines}")
        backend.play_by(worker := Worker(TEMPLATES[template], agent, notes))
        try:
            output = agent.run(sandbox, TASK, knows_context)
        finally:
            print(served.gateway.stdout)
        log = [json.loads(line) for line in served.gateway.stdout.splitlines()]
    assert DONE in output, output[-3000:]
    assert (sandbox.project / "codes.txt").read_text().split()[1:] == codes
    return worker, [line["error"] for line in log if line.get("error") and line["route"] != "other"]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("name", AGENTS)
def test_a_task_that_reads_and_writes(tmp_path, name, template):
    worker, errors = work(tmp_path, AGENTS[name], template, LARGE, notes=2, lines=3)
    assert (worker.summaries, errors) == (0, [])


def test_codex_takes_its_instructions_and_tools_from_the_catalog(tmp_path):
    codex = CodexWithPatches()
    codex.model = "coder"
    assert work(tmp_path, codex, "qwen3", LARGE, notes=1, lines=3, knows_context=True)[1] == []


def test_codex_writes_with_its_custom_tool(tmp_path):
    assert work(tmp_path, CodexWithPatches(), "gptoss", LARGE, notes=1, lines=3)[1] == []


@pytest.mark.parametrize("template", ["qwen3_5_think", "gptoss"])
@pytest.mark.parametrize("name", ["codex", "opencode"])
def test_told_of_a_small_context_it_compacts_in_time(tmp_path, name, template):
    worker, errors = work(tmp_path, AGENTS[name], template, SMALL, 12, 120, knows_context=True)
    assert worker.summaries and not errors


@pytest.mark.parametrize("template", ["qwen3_5_think", "gptoss"])
@pytest.mark.parametrize("name", ["claude", "opencode"])
def test_an_overflow_makes_it_compact(tmp_path, name, template):
    worker, errors = work(tmp_path, AGENTS[name], template, SMALL, notes=8, lines=220)
    assert worker.summaries and set(errors) == {"context_length_exceeded"}


def test_claude_code_lowers_a_limit_that_is_not_clamped_and_then_compacts(tmp_path):
    worker, errors = work(tmp_path, ClaudeCode(), "qwen3", 2 * SMALL, notes=16, lines=220)
    assert worker.summaries and set(errors) == {"context_length_exceeded"}


def test_claude_code_takes_pings_before_an_answer_or_an_overflow(tmp_path):
    worker, errors = work(tmp_path, ClaudeCode(), "qwen3", SMALL, 8, 220, heartbeat=0.01)
    assert worker.summaries and set(errors) == {"context_length_exceeded"}


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("context", [SMALL, SMALL * 3 // 4])
def test_codex_compacts_without_being_told_the_context(tmp_path, template, context):
    worker, errors = work(tmp_path, Codex(), template, context, notes=16, lines=220)
    assert worker.summaries and not errors
