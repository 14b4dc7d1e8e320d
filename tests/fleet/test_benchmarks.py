"""The benchmarks' short forms. They judge answers, counts and memory here, and never time."""

import json
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from benchmarks import tgi
from benchmarks.answers import CUT, Answer, read_answer
from benchmarks.client import Reply
from benchmarks.cost import report, sections
from benchmarks.fleet import faults
from benchmarks.fleet.script import Case
from benchmarks.routing.offline import Simulation, requests_of
from benchmarks.routing.plan import ONE, Layout, Round, Sample, Timetable
from benchmarks.routing.report import targets
from benchmarks.routing.workloads import WORKLOADS, Writer
from gateway.core.errors import SetupError
from gateway.local.weights import find_model
from tests.support.gateway import REPOSITORY
from tests.support.programs import program, unavailable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    program("redis-server")
    try:
        find_model(tgi.MODEL)
    except SetupError as error:
        unavailable(f"the real model is not available: {error}")

    def run(name, *args):
        results = tmp_path_factory.mktemp(name) / "results.json"
        command = [sys.executable, "-m", f"benchmarks.{name}", "--quick", "--json", results, *args]
        with subprocess.Popen(command, cwd=REPOSITORY) as process:
            try:
                assert process.wait() == 0, "see the captured output"
            finally:
                process.terminate()  # unlike a kill, this lets it end its own processes
        return json.loads(results.read_text())

    return run


def test_no_request_is_lost_to_faults(benchmark):
    figures = benchmark("fleet", "--only", "faults")["faults"]["figures"]
    assert figures[faults.CORRECT] + figures[faults.GRAMMAR_BROKEN] == figures["Requests"] >= 500
    assert figures["Gateway restarts"] >= 2
    assert figures["Answers continued midway"] > 0


def test_nothing_stays_behind(benchmark):
    figures = benchmark("fleet", "--only", "leaks")["leaks"]["figures"]
    assert figures["Sockets and files left open"] == figures["In-flight gauge at rest"] == 0
    assert sum(name.startswith("Ended: ") for name in figures) == 15


def test_input_past_each_limit_is_refused_under_a_memory_cap(benchmark):
    inputs = benchmark("fleet", "--only", "limits")["limits"]["inputs"]
    assert inputs["10 MB prompt"]["Status"] == 200
    assert {row["Status"] for row in inputs.values()} == {200, 400, 413}


def test_one_keys_abuse_fails_no_request_of_another(benchmark):
    together = benchmark("fleet", "--only", "abuse")["abuse"]["inputs"]["All at once"]
    assert (
        together["Failed"] == 0 and min(together["Replies"], together["Other key's requests"]) > 20
    )


def test_equal_keys_get_equal_tokens(benchmark):
    figures = benchmark("fleet", "--only", "fairness")["fairness"]["figures"]
    assert figures["Tokens of one key above the other's, %"] <= 20


def test_reloads_lose_nothing(benchmark):
    figures = benchmark("fleet", "--only", "reloads")["reloads"]["figures"]
    assert (figures["Reloads applied"], figures["Reloads rejected"]) == (6, 2)
    assert figures["Requests that failed"] == figures["Answers that the limited key got after"] == 0


def test_a_stream_outlives_a_real_engine(benchmark):
    figures = benchmark("fleet", "--only", "engines")["engines"]["figures"]
    assert (figures["Failovers"], figures["Tokens in the answer"]) == (1, 100)


def test_the_cost_benchmark_runs(benchmark, tmp_path):
    only = ["--only", "requests,streams,latency", "--only", "cache,agents,embeddings"]
    figures = benchmark("cost", *only, "--chart", tmp_path / "chart.svg")["figures"]
    assert set(figures[sections.REQUEST_CPU]) == set(figures[sections.TOKEN_CPU])
    assert (
        set(figures[sections.AGENT_CPU]) == set(figures[sections.CHAT_CPU]) == {"gateway", "relay"}
    )
    assert all(set(figures[name]) == {"gateway"} for name in sections.EMBEDDING_LOADS)
    assert set(figures[sections.HIT_CPU]) == {"memory", "Redis"}
    assert figures[sections.LOADED_MEMORY]["gateway"][0] < 150
    assert len(ElementTree.parse(tmp_path / "chart.svg").findall("{*}path")) == 4


@pytest.mark.parametrize("workload", ["shared", "agents"])
def test_routing_halves_the_wait_of_least_connections_in_virtual_time(benchmark, workload):
    timetable = Timetable()
    users = [*map(requests_of, WORKLOADS[workload](Writer(1), timetable.end))]
    one, four, blind = (
        Simulation(Layout(gateways), timetable, blind=blind).measure(users)
        for gateways, blind in ((1, False), (4, False), (1, True))
    )
    assert max(one.p90, four.p90) < blind.p90 / 2 and four.hits > 0.9 * one.hits


def test_budgets_compare_medians_of_the_subjects_that_ran():
    samples = {"gateway": [500, 900, 510], "smg": [400], "litellm": [15_000]}
    judged = report.budgets({sections.REQUEST_CPU: samples})
    assert [(ours, round(most)) for _, ours, most in judged] == [(510, 500), (510, 1000)]


def test_memory_is_judged_at_its_highest():
    judged = report.budgets({sections.LOADED_MEMORY: {"gateway": [120, 160, 140]}})
    assert [(ours, most) for _, ours, most in judged] == [(160, 150)]


def test_a_stream_without_its_end_counts_as_cut():
    event = b'data: {"choices": [{"index": 0, "text": "a", "finish_reason": "stop"}]}\n\n'
    headers = {b"content-type": b"text/event-stream"}
    whole = Reply(0, 0, 200, headers, bytearray(event + b"data: [DONE]\n\n"), complete=True)
    assert read_answer(whole) == Answer({0: "a"}, {0: "stop"})
    assert read_answer(replace(whole, body=bytearray(event))).error == CUT
    assert read_answer(replace(whole, complete=False)).error == CUT


RIGHT = Answer({0: "well now."}, {0: "stop"}, (9, 4))
BROKEN = Answer({0: "well"}, error="backend_error")


@pytest.mark.parametrize(
    ("constrained", "answer", "outcome"),
    [
        (False, RIGHT, faults.CORRECT),
        (False, replace(RIGHT, texts={0: "well well now."}), faults.WRONG),
        (False, replace(RIGHT, finishes={0: "length"}), faults.WRONG),
        (False, replace(RIGHT, usage=(9, 5)), faults.WRONG),
        (False, replace(RIGHT, error=CUT), faults.SILENTLY_CUT),
        (False, BROKEN, faults.FAILED),
        (True, BROKEN, faults.GRAMMAR_BROKEN),
        (True, replace(BROKEN, texts={}), faults.FAILED),
        (True, replace(BROKEN, texts={0: "ill"}), faults.WRONG),
    ],
)
def test_only_a_begun_grammar_stream_may_fail(constrained, answer, outcome):
    assert faults.judge(Case(1, stream=True, constrained=constrained), answer, RIGHT) == outcome


def test_routing_is_judged_on_the_requests_of_all_rounds_together():
    def round_with(*seconds):
        return Round([Sample(0, first_token) for first_token in seconds], 100, 90)

    ours = [round_with(*[seconds] * 10) for seconds in (0.1, 0.2, 0.1)]
    theirs = [round_with(*[0.1] * 10), round_with(*[0.1] * 9, 0.16)]
    (target,) = targets("agents", {ONE: {"gateway": ours, "smg": theirs}})
    assert (target.ratio, target.met) == (2, False)
