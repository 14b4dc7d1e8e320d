"""One suite for any engine. `scripts/live` points it at a server; else it replays recordings."""

import os
import re
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.live import probe_model, tape
from tests.live.engine import TOKEN, Live
from tests.support.gateway import run_gateway

URL = os.environ.get("LIVE_URL")
FLAGS = os.environ.get("LIVE_FLAGS", "").splitlines()  # for `gateway serve`
RECORD = os.environ.get("LIVE_RECORD")  # the recording's name
# Every answer is the engine's first, however slow the machine.
ALWAYS = ("--cache", "off", "--retries", "0", "--health-timeout", "600")
PATIENCE = ("--first-token-timeout", "900", "--idle-timeout", "900", "--total-timeout", "3600")

_RAN = pytest.StashKey[bool]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when == "call":
        item.stash[_RAN] = not report.skipped
    return report


def pytest_collection_modifyitems(items):
    """A recording holds the tests that ran on it. The others are left out, not skipped."""
    items[:] = [item for item in items if URL or _is_recorded(item)]
    for item in items:
        if URL and "running" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(3600))


def _is_recorded(item):
    name = getattr(item, "callspec", None) and item.callspec.params.get("running")
    return not name or _test_name(item) in tape.tests_of(name)


def _test_name(item):
    given = [str(value) for name, value in item.callspec.params.items() if name != "running"]
    return "-".join([item.originalname, *given])


@contextmanager
def _serving(url, flags, deck=None):
    with run_gateway("--backend", url, *ALWAYS, *PATIENCE, *flags, env=TOKEN) as gateway:
        yield Live(gateway, url, flags, deck)


@pytest.fixture(scope="session", params=["live"] if URL else tape.names())
def running(request, tmp_path_factory):
    if not URL:
        folder = probe_model.write(tmp_path_factory.mktemp("models") / probe_model.NAME)
        flags, rows = tape.load(request.param, folder)
        with tape.Player(rows) as player, _serving(player.url, flags, player) as live:
            yield live
    elif not RECORD:
        with _serving(URL, FLAGS) as live:
            yield live
    else:
        with tape.Recorder(URL) as recorder, _serving(recorder.url, FLAGS, recorder) as live:
            yield live
        found = re.search(rf"(/[\w./-]+/{probe_model.NAME})\b", str([FLAGS, recorder.rows]))
        tape.save(RECORD, FLAGS, recorder.tests, recorder.rows, found and Path(found[1]))


@pytest.fixture
def engine(running, request):
    """The gateway in front of the engine, for a test that suits any model."""
    deck = running.deck
    if deck:
        unrecorded = request.node.get_closest_marker("unrecorded")
        kept = not unrecorded or unrecorded.kwargs.get("but_on") == running.kind
        deck.test = _test_name(request.node) if kept else None
    yield running
    if isinstance(deck, tape.Recorder) and deck.test and request.node.stash.get(_RAN, False):
        deck.tests.append(deck.test)
    if isinstance(deck, tape.Player):
        unknown, deck.unknown = deck.unknown, []
        assert not unknown, "the real engine was never sent this; record it again"


@pytest.fixture
def chat_model(engine):
    if engine.is_probe:
        pytest.skip("needs a model that is tuned for chat")
    return engine


@pytest.fixture
def probe(engine):
    if not engine.is_probe:
        pytest.skip(f"needs the model {probe_model.NAME}")
    return engine


@pytest.fixture(params=["whole", "stream"])
def stream(request):
    return request.param == "stream"
