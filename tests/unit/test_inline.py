"""Work is tried on the event loop only at sizes that are likely to finish there."""

import pytest

from gateway.resources import inline


@pytest.mark.parametrize(
    ("seconds", "tried"), [(0.04, [10]), (0.001, [10, 500, 3000]), (0, [10, 500, 3000, 10**6])]
)
def test_the_latest_run_in_a_thread_decides(monkeypatch, seconds, tried):
    def sizes_tried():
        return [size for size in (10, 500, 3000, 10**6) if tries.attempt(size, lambda: "done")]

    monkeypatch.setattr(inline, "thread_time", iter([0, 9, 0, seconds]).__next__)
    tries = inline.InlineTries()
    assert len(sizes_tried()) == 4
    assert tries.measured(1000, lambda: "done") == "done"
    assert sizes_tried() == []
    tries.measured(1000, lambda: "done")
    assert sizes_tried() == tried
