"""Chooses the tests of a tier, and shares them out among parallel workers."""

import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support", "tests.fleet.replicas")

from tests.support import tiers  # noqa: E402

TESTS = Path(__file__).parent


def pytest_addoption(parser):
    parser.addoption(
        "--tier", choices=["fast", "default", "all"], default="all", help="see scripts/test"
    )


def pytest_xdist_auto_num_workers(config):
    """One more than the cores, as tests often wait. Past eight, the longest group sets the time."""
    if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
        return None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    spare = config.option.tier != "fast"  # where another worker's start-up costs more than it saves
    return min((cores or 1) + spare, 8)


def pytest_ignore_collect(collection_path, config):
    if collection_path.match("test_*.py"):
        file = collection_path.relative_to(TESTS).as_posix()
        return None if tiers.has_file(config.option.tier, file) else True
    return None


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    yield
    if config.option.tier != "all":
        items[:] = tiers.select(config.option.tier, items)
    if hasattr(config, "workerinput"):
        items[:] = tiers.in_order_of_starting(items)
        for item in items:
            item.add_marker(pytest.mark.xdist_group(tiers.group_of(item)))


def pytest_terminal_summary(terminalreporter, config):
    if note := tiers.LEFT_OUT.get(config.option.tier):
        terminalreporter.write_line(note, yellow=True)
