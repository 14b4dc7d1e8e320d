"""Collections are rare, so a request that ends in a cycle would hold its memory for long."""

import re
import signal

from tests.support.backends.script import NAN, Fault, Gate, Token
from tests.support.backends.tgi import Tgi
from tests.support.served import serve

# Loaded by the gateway's interpreter. On a signal, it names the parts that were in cycles.
REPORTER = """
import gc, signal, sys

def report(*_):
    gc.collect()
    names = {type(one).__name__ for one in gc.garbage if type(one).__module__[:7] == "gateway"}
    parts = names & {"Exchange", "Flight", "Job", "Request", "Prepared", "_HeadJoiner"}
    print("In cycles:", sorted(parts), file=sys.stderr)

gc.set_debug(gc.DEBUG_SAVEALL)
signal.signal(signal.SIGUSR2, report)
"""
SCRIPTS = [["fine"], [], [Token("a", NAN)], [Fault.ERROR], ["The", " cat", Fault.RESET]]
MISTAKES = [
    {"temperature": "hot"},
    {"max_tokens": 2000, "messages": [{"role": "user", "content": "#" * 3000}]},
    {"messages": [{"role": "user", "content": "x" * 100_000}]},  # refused in a thread
    {"response_format": {"type": "regex", "value": "("}},
    {"tools": [{"function": {"name": "a b"}}]},
]


def test_no_request_ends_in_a_cycle(tmp_path, stream):
    (tmp_path / "sitecustomize.py").write_text(REPORTER)
    with serve(Tgi(), env={"PYTHONPATH": tmp_path}) as served:
        for number, script in enumerate(SCRIPTS):
            served.backend.play(*script)
            assert bool(served.chat(str(number), stream=stream).error) == (script != ["fine"])
        served.backend.play(gate := Gate())
        with served.unread_chat(stream=stream):
            gate.wait_until_reached()
        served.backend.calls[-1].wait_for_hang_up()
        served.backend.play(Fault.ERROR)
        assert served.chat(n=3, stream=stream).error
        served.backend.play("prose")
        assert served.chat(response_format={"type": "json_object"}, stream=stream).error
        for mistake in MISTAKES:
            assert served.chat(stream=stream, **mistake).status == 400
        gateway = served.gateway
        gateway.process.send_signal(signal.SIGUSR2)
        found = gateway.wait_for(
            lambda: re.search(r"In cycles: (.*)\n", gateway.stderr), "a report"
        )
    assert found[1] == "[]"
