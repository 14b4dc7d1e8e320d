"""The settings files, flags, Helm values, metric names and Redis entries of each release work."""

import json
import time

import pytest
import yaml

from gateway.cli import serve
from gateway.config.sources import load_settings
from tests.deploy.cluster import render
from tests.support.releases import HEADERS, RELEASES, as_when_stored
from tests.support.shared_data import json_lines

MADE_ANEW = ("id", "call_id", "created", "created_at", "system_fingerprint")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def running():
    with as_when_stored() as running:
        yield running


def assert_holds(now, then, skipped=()):
    """All that was there is there still. Only new fields may have been added."""
    if isinstance(then, dict):
        for name in then.keys() - set(skipped):
            assert name in now
            assert_holds(now[name], then[name], skipped)
    elif isinstance(then, list):
        for one, old in zip(now, then, strict=True):
            assert_holds(one, old, skipped)
    else:
        assert now == then


def test_a_settings_file_means_what_it_meant(release):
    settings = load_settings({}, str(release / "settings.yaml"), {})
    models = [model.model_dump() for model in settings.served_models()]
    then = json.loads((release / "settings.json").read_text())
    assert_holds({"gateway": settings.model_dump(), "models": models}, then)


def test_every_flag_is_there(release):
    flags = {flag for option in serve.params for flag in (*option.opts, *option.secondary_opts)}
    assert set((release / "flags.txt").read_text().split()) <= flags


def test_helm_values_give_the_same_objects(release):
    now = render(yaml.safe_load((release / "values.yaml").read_text()))
    for then in json.loads((release / "manifests.json").read_text()):
        made = now.get(then["kind"], then["metadata"]["name"])
        assert_holds(made, then, skipped=("helm.sh/chart", "app.kubernetes.io/version"))


def test_every_metric_is_there_with_its_labels(release, running):
    fleet, _ = running
    fleet["tgi"].chat(stream=True)
    now = {" ".join([one.name, *sorted(one.labels)]) for one in fleet.gateway.samples()}
    then = (release / "metrics.txt").read_text().splitlines()
    on_linux = "process_open_fds" in now
    assert {name for name in then if on_linux or not name.startswith("process_")} <= now


def test_cache_entries_are_hits_and_open_whole(release, running):
    fleet, redis = running
    for row in json_lines(release / "cache.jsonl"):
        redis.set(row["key"], row["entry"])
        served = fleet[row["request"]["model"]]
        reply = served.gateway.http.post(row["path"], json=row["request"], headers=HEADERS)
        assert reply.headers.get("x-cache") == "hit", (row["request"], reply.text)
        kept = {"store": True} if "store" in row["reply"] else {}  # a response's items now are
        assert_holds(reply.json(), row["reply"] | kept, MADE_ANEW)


def test_a_keys_stored_use_still_counts(release, running):
    fleet, redis = running
    stored = json.loads((release / "rate-limit.json").read_text())
    redis.hset(stored["key"], mapping=stored["fields"] | {"at": time.time()})
    refused = fleet["tgi"].chat(headers={"authorization": "Bearer spent-key"})
    assert refused.failure == (429, "rate_limit_exceeded")
