"""A real Prometheus, with the shipped configuration, watches real gateways."""

import json
import re
import subprocess
from contextlib import ExitStack, closing, contextmanager, suppress

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy import manual
from tests.deploy.cluster import background
from tests.support.backends.script import NAN, Fault, Token
from tests.support.backends.sglang import SGLang
from tests.support.backends.tgi import Tgi
from tests.support.gateway import COMMAND, REPOSITORY, Gateway, environment, run_gateway
from tests.support.model import tiny_model
from tests.support.programs import program
from tests.support.redis import free_port, run_redis
from tests.support.served import OFFLINE, Served
from tests.support.waiting import DEADLINE, eventually

FOLDER = REPOSITORY / "deploy/prometheus"
DASHBOARD = json.loads((REPOSITORY / "deploy/grafana/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
(GROUP,) = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"]
ALERTS = {rule["alert"]: rule for rule in GROUP["rules"]}
DIGITS = {"type": "regex", "value": "[0-9]+"}


class Prometheus:
    def __init__(self, client):
        self._client = client

    def ask(self, path, **params):
        reply = self._client.get(f"/api/v1/{path}", params=params)
        assert reply.status_code == 200, reply.text
        return reply.json()["data"]

    def values(self, query):
        return [float(one["value"][1]) for one in self.ask("query", query=query)["result"]]

    def ready(self):
        with suppress(httpx.TransportError):
            return self._client.get("/-/ready").status_code == 200

    def alerts(self, job):
        """Those whose condition holds. promtool tests how long it must hold before they fire."""
        labels = [alert["labels"] for alert in self.ask("alerts")["alerts"]]
        return {(one["alertname"], one.get("model")) for one in labels if one["job"] == job}

    def expect(self, job, *alerts):
        with suppress(AssertionError):
            eventually(lambda: self.alerts(job) == {*alerts})
        assert self.alerts(job) == {*alerts}


@contextmanager
def run_prometheus(folder, gateways):
    """Each gateway is a job of its own, and is scraped far more often than usual."""
    config = yaml.safe_load((FOLDER / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "200ms"}
    config["rule_files"] = [str(FOLDER / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [
        {"targets": [gateway.url.removeprefix("http://")], "labels": {"job": job}}
        for job, gateway in gateways.items()
    ]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    command = [program("prometheus"), f"--config.file={folder}/prometheus.yml"]
    command += [f"--storage.tsdb.path={folder}/data", f"--web.listen-address={address}"]
    client = httpx.Client(base_url=f"http://{address}", timeout=DEADLINE, trust_env=False)
    with background(command, folder / "log"), client:
        prometheus = Prometheus(client)
        eventually(prometheus.ready, "Prometheus")
        eventually(lambda: sum(prometheus.values("up")) == len(gateways), "the first scrapes")
        yield prometheus


class Site:
    """A gateway with its own Redis and a backend, which has not started yet."""

    def __init__(self, stack, backend=None, **settings):
        self.redis = stack.enter_context(run_redis())
        self.backend = backend or Tgi(info={"model_id": "acme/tiny"})
        stack.callback(self.backend.close)
        own = {"backends": [self.backend.url], "redis": self.redis.url, "health_interval": 0.25}
        own |= {"tokenizer": str(tiny_model().folder), "log_format": "json"}
        running = run_gateway(settings=own | settings, env=OFFLINE, ready=False)
        self.gateway = stack.enter_context(running)
        self.served = Served(self.gateway, self.backend, headers={"authorization": "Bearer secret"})


@pytest.fixture(scope="module")
def unheard(tmp_path_factory):
    """A gateway whose request log goes to a full disk, and its settings file."""
    folder = tmp_path_factory.mktemp("unheard")
    config = folder / "gateway.yaml"
    with Tgi() as tgi, open("/dev/full", "wb") as stdout, (folder / "stderr").open("wb") as stderr:
        config.write_text(f"backend: {tgi.url}\n")
        (folder / "stdout").touch()
        command = [*COMMAND, "serve", "--port", "0", "--config", config]
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr, env=environment(OFFLINE))
        with closing(Gateway(process, folder)) as gateway:
            yield gateway, config


@pytest.fixture(scope="module")
def sites():
    keys = [{"name": "team", "key": "secret"}]
    with ExitStack() as stack:
        yield {
            "busy": Site(stack, SGLang(), name="tiny", keys=keys, replica_concurrency=4),
            "faulty": Site(stack, name="tiny", retries=0, cache="off"),
            "unnamed": Site(stack),
            "workers": Site(stack, workers=2),
            # A name with an empty label fails to resolve without a question to any server.
            "unresolved": Site(stack, name="tiny", backends=["dns+http://no..name:8080"]),
        }


@pytest.fixture(scope="module")
def prometheus(sites, unheard, tmp_path_factory):
    gateways = {job: site.gateway for job, site in sites.items()} | {"unheard": unheard[0]}
    with run_prometheus(tmp_path_factory.mktemp("prometheus"), gateways) as prometheus:
        yield prometheus


def traffic(site):
    """A little of everything that the dashboard shows."""
    served = site.served.fresh()
    site.backend.cached_tokens = 3
    site.backend.play_each([Fault.ERROR], ["Hello", " world"])
    assert served.chat(stop=["wor"], headers={"x-use-cache": "0"}).text == "Hello "
    assert served.chat(stream=True).text == "Hello world"
    assert served.chat("word " * 9999).status == 400


def for_the_busy_site(query):
    variables = {"$job": "busy", "$model": "tiny", "$__rate_interval": "1m"}
    return re.sub(r"\$\w+", lambda name: variables[name[0]], query)


def test_every_dashboard_query_has_data(sites, prometheus):
    def empty():
        traffic(sites["busy"])
        filled = [*map(for_the_busy_site, QUERIES)]
        busy = [query for query in filled if "rate(" in query]
        return [
            query
            for query in filled
            if not any(one > 0 if query in busy else one >= 0 for one in prometheus.values(query))
        ]

    with suppress(AssertionError):
        eventually(lambda: not empty())
    assert empty() == []
    panels = {panel["title"]: panel["targets"][0]["expr"] for panel in DASHBOARD["panels"]}
    assert prometheus.values(for_the_busy_site(panels["Places"])) == [4]
    assert 0 < prometheus.values(for_the_busy_site(panels["Prefix-cache hits"]))[0] < 1
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        found = prometheus.ask(
            f"label/{label}/values", **{"match[]": series.replace("$job", "busy")}
        )
        assert {"job": "busy", "model": "tiny"}[variable["name"]] in found


@pytest.mark.parametrize("job", ["unnamed", "workers"])
def test_no_healthy_replica_before_the_model_is_found_and_after(sites, prometheus, job):
    prometheus.expect(job, ("GatewayNoHealthyReplica", None))
    sites[job].backend.start()
    prometheus.expect(job)
    sites[job].backend.stop()
    prometheus.expect(job, ("GatewayNoHealthyReplica", "acme/tiny"))
    sites[job].backend.info = {"model_id": "acme/next"}
    sites[job].backend.start()
    prometheus.expect(job)


def test_no_healthy_replica_while_a_name_has_never_resolved(prometheus):
    prometheus.expect("unresolved", ("GatewayNoHealthyReplica", "tiny"))


@pytest.mark.parametrize("job", ["unnamed", "workers"])
def test_redis_away(sites, prometheus, job):
    sites[job].backend.start()
    sites[job].redis.kill()
    prometheus.expect(job, ("GatewayRedisAway", None))
    sites[job].redis.start()
    prometheus.expect(job)


def test_a_single_burst_of_each_failure_is_seen(sites, prometheus):
    site = sites["faulty"]
    site.backend.start()
    # A request before that would count as a backend error.
    eventually(lambda: site.gateway.metric("gateway_replicas", state="healthy") > 0, "the replica")
    site.served.fresh()
    prometheus.expect("faulty")
    seen = []
    for alert, script, fields, code in [
        ("GatewayNaNOutput", [Token("a", NAN)], {}, "nan_output"),
        ("GatewayFormatFailures", ["prose"], {"response_format": DIGITS}, "format_violation"),
        ("GatewayBackendErrors", ["Hello", Fault.ERROR], {}, "backend_error"),
    ]:
        site.backend.play(*script)
        for _ in range(2):
            assert site.served.chat(**fields).error["code"] == code
        seen.append((alert, "tiny"))
        prometheus.expect("faulty", *seen)
    (group,) = prometheus.ask("rules")["groups"]
    assert {rule["name"]: rule["health"] for rule in group["rules"]} == dict.fromkeys(ALERTS, "ok")


def test_rejected_settings_and_a_lost_log(unheard, prometheus):
    gateway, config = unheard
    right = config.read_text()
    prometheus.expect("unheard")
    config.write_text(f"{right}retries: many\n")
    prometheus.expect("unheard", ("GatewayReloadRejected", None))
    config.write_text(right)
    assert gateway.http.get("/v1/models").status_code == 200
    prometheus.expect("unheard", ("GatewayLogLinesDropped", None))


def test_promtool():
    cases = REPOSITORY / "tests/deploy/alert-cases.yaml"
    for args in (["check", "config", FOLDER / "prometheus.yml"], ["test", "rules", cases]):
        done = subprocess.run([program("promtool"), *args], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    tests = yaml.safe_load(cases.read_text())["tests"]
    tried = {(one["alertname"], "exp_alerts" in one) for t in tests for one in t["alert_rule_test"]}
    assert tried == {(alert, fires) for alert in ALERTS for fires in (True, False)}


def test_the_manual_lists_the_real_metrics(sites):
    traffic(sites["busy"])
    real = {}
    for family in text_string_to_metric_families(sites["busy"].gateway.http.get("/metrics").text):
        if family.name.startswith("gateway_") and not family.name.endswith("_created"):
            labels = {label for sample in family.samples for label in sample.labels} - {"le"}
            real[family.name + "_total" * (family.type == "counter")] = (family.type, labels)
    rows = manual.table("monitoring.md", "Metrics")
    assert real == {manual.names(row[0])[0]: (row[1], {*manual.names(row[2])}) for row in rows}
    meanings = {manual.names(row[0])[0]: manual.names(row[3]) for row in rows}
    meanings["gateway_key_tokens_total"] += meanings["gateway_tokens_total"]
    for sample in sites["busy"].gateway.samples():
        for label in sample.labels.keys() & {"kind", "result", "state"}:
            assert sample.labels[label] in meanings[sample.name.replace("_created", "_total")]


def test_the_manual_lists_the_real_log_fields(sites):
    site = sites["busy"]
    line = site.gateway.log_line(site.served.fresh().chat())
    rows = manual.table("monitoring.md", "Logs")
    assert {name for row in rows for name in manual.names(row[0])} == {*line}


def test_the_manual_lists_the_real_alerts():
    listed = {manual.names(row[0])[0]: row[1:3] for row in manual.table("monitoring.md", "Alerts")}
    assert listed == {name: [one["labels"]["severity"], one["for"]] for name, one in ALERTS.items()}
