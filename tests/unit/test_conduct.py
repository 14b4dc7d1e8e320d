"""What a request's failures count for, and how long a bar lasts."""

from types import SimpleNamespace

import pytest

from gateway.config.settings import ModelOptions
from gateway.core.calls import MOST_NOTES, CallNote, Calls
from gateway.core.errors import GatewayError
from gateway.upstream import conduct
from gateway.upstream.conduct import Conduct, Record
from gateway.upstream.replica import Replica


@pytest.fixture
def pair():
    replicas = [Replica(f"http://replica{number}.test", ModelOptions()) for number in range(2)]
    for replica in replicas:
        replica.problem = None
    return replicas


def test_a_request_counts_once_however_many_of_its_calls_fail(pair):
    for available in (True, True, False):
        request = Conduct()
        for _ in range(16):
            request.blame(pair[0])
            request.confirm_blame(pair[0])
        assert pair[0].available is available


@pytest.mark.parametrize("key", ["", "ann"])
def test_a_request_that_fails_everywhere_counts_nowhere(pair, key):
    for _ in range(10):
        request = Conduct(key)
        for replica in pair:
            request.blame(replica)
    assert all(replica.available_to(key) for replica in pair)


def test_failures_count_for_other_keys_once_another_replica_has_answered(pair):
    replica, requests = pair[0], [Conduct("ann") for _ in range(3)]
    for request in requests:
        request.blame(replica)
    assert replica.available_to("bob") and not replica.available_to("ann")
    for request in requests:
        request.confirm_blame(replica)
    assert not replica.available_to("bob")


def test_a_bar_counts_down_and_ends(monkeypatch):
    clock, record = SimpleNamespace(now=119.5), Record(barred_until=160)
    monkeypatch.setattr(conduct, "monotonic", lambda: clock.now)
    with pytest.raises(GatewayError) as raised:
        record.refuse_if_barred()
    assert (raised.value.status, raised.value.retry_after) == (503, 41)
    clock.now = 160
    record.refuse_if_barred()


def test_of_many_calls_the_failed_and_the_slowest_are_kept():
    calls = Calls()
    for choice in range(200):
        outcome = "backend_error" if choice == 3 else "ok"
        calls.add(CallNote("replica", choice, 0, 9 if choice == 50 else 1, outcome))
    assert {3, 50, 199} <= {note.choice for note in calls.notes}
    assert (len(calls.notes), calls.omitted) == (MOST_NOTES, 200 - MOST_NOTES)
