"""`gateway doctor` and start-up say what the engine in front of them lacks."""

import pytest

from tests.support.backends.tgi import Tgi
from tests.support.commands import run_command
from tests.support.served import serve

SCORING = "--enable-prefill-logprobs"


def notes(backend):
    with backend:
        done = run_command("doctor", backend.url)
    return [line for line in done.stdout.splitlines() if line.startswith("Note: ")]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, SCORING),
        ({"scores": True, "max_input": 2000}, "--max-input-tokens 4095"),
        ({"version": "0.6.0"}, "version 0.6.0, and the gateway was not checked"),
    ],
)
def test_both_name_what_is_missing(options, words):
    (note,) = notes(Tgi(**options))
    assert words in note
    with serve(Tgi(**options), health_interval=0.05) as served:
        served.gateway.wait_for(lambda: served.backend.paths.count("/info") > 3, "more checks")
        assert served.gateway.stderr.count(words) == 1


@pytest.mark.parametrize("options", [{"scores": True}, {"version": "2.4.1", "max_input": 2000}])
def test_doctor_has_no_note_for_a_server_that_lacks_nothing(options):
    assert notes(Tgi(**options)) == []
