"""What real Helm makes of the chart."""

import json
import tomllib

import pytest
import yaml

from gateway import __version__
from gateway.config.settings import Settings
from tests.deploy import manual
from tests.deploy.cluster import CHART, EVERYTHING, MINIMAL, helm, render
from tests.support.gateway import REPOSITORY

NGINX = "nginx.ingress.kubernetes.io/"
DEFAULTS = yaml.safe_load((CHART / "values.yaml").read_text())


def settings_file(manifests):
    return yaml.safe_load(manifests.get("ConfigMap")["data"]["gateway.yaml"])


@pytest.mark.parametrize("values", [MINIMAL, EVERYTHING], ids=["minimal", "everything"])
def test_lint(values):
    done = helm("lint", "--strict", CHART, values=values)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_versions_are_the_gateways():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert (chart["name"], chart["appVersion"]) == (project["name"], __version__)
    for path in (REPOSITORY / "deploy/kubernetes").iterdir():
        assert f"image: generate-gateway:{__version__} " in path.read_text()


def test_every_value_is_in_the_schema_the_tests_and_the_manual():
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]
    rows = manual.table("deployment.md", "Values")
    documented = {name for row in rows for name in manual.names(row[0])}
    assert {*DEFAULTS} == {*EVERYTHING} == documented == {*schema} - {"global", "enabled"}


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({"backends": []}, "set backends"),
        ({"backends": "http://tgi:8080"}, "array"),
        ({"backend": ["http://tgi:8080"]}, "backend"),
        ({"ingress": {"enable": True}}, "enable"),
        ({"image": {"tag": 1.10}}, "string"),
        ({"settings": {"models": [{"backends": ["http://a"]}]}}, "give the backends once"),
        ({"settings": {"port": 9000}}, "service.port"),
        ({"settings": {"drain-timeout": 60}}, "drain-timeout"),
        ({"settings": {"drain_timeout": "1m"}}, "drain_timeout"),
        ({"redis": {"enabled": True}, "settings": {"redis": "redis://a"}}, "turn it off"),
        ({"secretEnv": {"GATEWAY_APIKEY": {"name": "a", "key": "b"}}}, "GATEWAY_API_KEY"),
        ({"secretEnv": {"GATEWAY_API_KEY": "the-key-itself"}}, "object"),
        ({"ingress": {"enabled": True, "tlsSecretName": "a"}}, "needs ingress.host"),
    ],
)
def test_a_wrong_value_is_refused(values, advice):
    done = helm("template", CHART, values=MINIMAL | values)
    assert done.returncode != 0
    assert advice in done.stderr


@pytest.mark.parametrize("ending", ["", "\n", "\n\n"])
def test_settings_arrive_unchanged(ending):
    settings = {
        "max_body_bytes": 16_000_000,
        "cache_memory_bytes": 8 * 2**30,
        "redis_timeout": 0.05,
        "cache": "off",
        "failover": False,
        "aliases": ["1.10", "no", "null", "0x10", "é 🙂"],
        "api_keys": ["${KEY}"],
        "chat_template": "  {{- messages[0]['content'] }} <|x|> \\n \"#\"\n\t{{ .Values }}"
        + ending,
        "tokenizer": f"last\nin the file{ending}",
    }
    rendered = settings_file(render(MINIMAL | {"settings": settings}))
    assert rendered == DEFAULTS["settings"] | MINIMAL | settings
    assert type(rendered["max_body_bytes"]) is type(rendered["cache_memory_bytes"]) is int


def test_pods_restart_when_the_settings_change_and_only_then():
    first = render(MINIMAL).pod()
    assert render(MINIMAL | {"replicaCount": 5}).pod() == first
    for change in ({"backends": ["b"]}, {"settings": {"retries": 0}}, {"redis": {"enabled": True}}):
        assert render(MINIMAL | change).pod() != first


@pytest.mark.parametrize(
    ("settings", "pre_stop", "grace"),
    [
        ({}, ["sleep", "5"], 40),
        ({"drain_delay": 2.5, "drain_timeout": 1_200_000}, ["sleep", "3"], 1_200_011),
        ({"drain_delay": 0}, None, 30),
        ({"drain_delay": None, "drain_timeout": None}, None, Settings().drain_timeout + 5),
    ],
)
def test_the_grace_period_follows_the_drain(settings, pre_stop, grace):
    spec = render(MINIMAL | {"settings": settings}).pod()["spec"]
    hooks = spec["containers"][0].get("lifecycle")
    assert (hooks and hooks["preStop"]["exec"]["command"]) == pre_stop
    assert spec["terminationGracePeriodSeconds"] == grace


@pytest.mark.parametrize(
    ("settings", "timeout", "size"),
    [
        (MINIMAL, Settings().total_timeout, Settings().max_body_bytes),
        (MINIMAL | {"total_timeout": 2_000_000, "max_body_bytes": 10**9}, 2_000_000, 10**9),
        ({"models": [MINIMAL | {"total_timeout": 3600}]}, 3600, Settings().max_body_bytes),
        ({"models": {"a": MINIMAL | {"total_timeout": 3600}}}, 3600, Settings().max_body_bytes),
    ],
)
def test_the_ingress_lets_through_what_the_gateway_allows(settings, timeout, size):
    ingress = render({"settings": settings, "ingress": {"enabled": True}}).get("Ingress")
    assert ingress["metadata"]["annotations"] == {
        f"{NGINX}proxy-buffering": "off",
        f"{NGINX}proxy-read-timeout": str(timeout + 60),
        f"{NGINX}proxy-send-timeout": str(timeout + 60),
        f"{NGINX}proxy-body-size": str(size),
    }


def test_each_selector_finds_its_own_pods():
    chart = render(EVERYTHING)
    for name in ("gateway", "gateway-redis"):
        assert chart.selected(chart.get("Service", name)["spec"]["selector"]) == [name]
        policy = chart.get("NetworkPolicy", name)["spec"]
        assert chart.selected(policy["podSelector"]["matchLabels"]) == [name]
        caller = policy["ingress"][0]["from"][0]["podSelector"]["matchLabels"]
        assert chart.selected(caller) == ["gateway-test" if name == "gateway" else "gateway"]
    budget = chart.get("PodDisruptionBudget")["spec"]["selector"]["matchLabels"]
    assert chart.selected(budget) == ["gateway"]
    monitor = chart.get("ServiceMonitor")["spec"]
    wanted = monitor["selector"]["matchLabels"].items()
    (scraped,) = (one for one in chart.of("Service") if wanted <= one["metadata"]["labels"].items())
    assert scraped == chart.get("Service")
    assert monitor["endpoints"][0]["port"] == scraped["spec"]["ports"][0]["name"]


def test_values_reach_their_places():
    chart = render(EVERYTHING)
    pod, ingress = chart.pod(), chart.get("Ingress")
    assert "replicas" not in chart.get("Deployment")["spec"]  # an upgrade would undo the scaling
    assert pod["spec"]["containers"][0]["image"] == "registry.example.com/gateway:1.10"
    for field in ("imagePullSecrets", "nodeSelector", "tolerations", "affinity"):
        assert pod["spec"][field] == EVERYTHING[field]
    assert pod["metadata"]["labels"]["team"] == "42"
    assert ingress["metadata"]["annotations"][f"{NGINX}proxy-send-timeout"] == "30"
    assert ingress["spec"]["tls"] == [{"secretName": "certificate", "hosts": ["*.example.com"]}]
    assert chart.get("ServiceMonitor")["metadata"]["labels"]["release"] == "prometheus"
    for one in chart.pods():
        assert one["spec"]["enableServiceLinks"] is False
        assert one["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
