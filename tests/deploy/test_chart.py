"""What real Helm makes of the chart."""

import json
import tomllib

import pytest
import yaml

from gateway import __version__
from gateway.config.changes import NEEDS_RESTART
from gateway.config.settings import MIB, Settings
from tests.deploy import manual
from tests.deploy.cluster import CHART, EVERYTHING, MINIMAL, Manifests, helm, render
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
        ({"tls": {"secretName": "a"}, "settings": {"tls_cert": "/b"}}, "certificate once"),
        ({"settings": {"backend_ca": "/etc/gateway-secrets/ca/ca.crt"}}, "Secret ca: add it"),
        ({"secretFiles": ["a/b"]}, "secretFiles"),
        ({"liveReload": "yes"}, "boolean"),
    ],
)
def test_a_wrong_value_is_refused(values, advice):
    done = helm("template", CHART, values=MINIMAL | values)
    assert done.returncode != 0
    assert advice in done.stderr


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("ending", ["", "\n", "\n\n"])
def test_settings_arrive_unchanged(ending, live):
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
    rendered = settings_file(render(MINIMAL | {"settings": settings, "liveReload": live}))
    assert rendered == DEFAULTS["settings"] | MINIMAL | settings
    assert type(rendered["max_body_bytes"]) is type(rendered["cache_memory_bytes"]) is int


def test_pods_restart_when_the_settings_change_and_only_then():
    first = render(MINIMAL).pod()
    assert render(MINIMAL | {"replicaCount": 5}).pod() == first
    for change in ({"backends": ["b"]}, {"settings": {"retries": 0}}, {"redis": {"enabled": True}}):
        assert render(MINIMAL | change).pod() != first


def test_with_live_reload_pods_restart_only_for_what_needs_it():
    def pod(**settings):
        values = {"liveReload": True, "settings": {"api_keys": ["a"]} | MINIMAL | settings}
        return render(values).pod()

    first = pod()
    keys = [{"name": "team", "key_sha256": "0" * 64}]
    assert pod(backends=["b"], retries=0, api_keys=[], keys=keys, max_body_bytes=9) == first
    for name in {*NEEDS_RESTART, "tls_cert"} - {"host", "port"}:  # the chart refuses those two
        assert pod(**{name: "1"}) != first, name
    assert pod(api_keys=[]) != first


def limits(manifests, name="gateway"):
    return manifests.pod(name)["spec"]["containers"][0]["resources"].get("limits")


@pytest.mark.parametrize(
    ("values", "memory"),
    [
        ({}, "1Gi"),
        ({"settings": {"max_memory_bytes": 64 * MIB}}, "1Gi"),
        ({"settings": {"max_memory_bytes": 4096 * MIB + 1}}, "4369Mi"),
        ({"settings": {"workers": 4, "cache_memory_bytes": 256 * MIB}}, "4224Mi"),
        ({"extraEnv": [{"name": "GATEWAY_WORKERS", "value": "2"}]}, "1696Mi"),
        ({"settings": {"workers": 4}, "resources": {"limits": {"cpu": 4}}}, "3264Mi"),
        ({"settings": {"workers": 4}, "resources": {"limits": {"memory": "1Gi"}}}, "1Gi"),
        ({"resources": {"limits": {"memory": 2 * 10**9}}}, 2 * 10**9),
        ({"resources": {"limits": {"memory": None}}}, None),
        ({"resources": {"limits": None}}, None),
        ({"resources": None}, None),
    ],
)
def test_the_memory_limit_follows_the_budget_unless_it_is_given(values, memory):
    assert (limits(render(MINIMAL | values)) or {}).get("memory") == memory


def test_the_limits_allow_for_the_gateways_own_defaults():
    each = (Settings().max_memory_bytes + Settings().cache_memory_bytes) // MIB + 256
    assert limits(render(MINIMAL | {"settings": {"workers": 2}})) == {
        "memory": f"{2 * each + 128}Mi"
    }
    for file, name in (("sidecar.yaml", "model"), ("headless.yaml", "gateway")):
        manifests = Manifests((REPOSITORY / "deploy/kubernetes" / file).read_text())
        assert limits(manifests, name) == limits(render(MINIMAL))


@pytest.mark.parametrize(
    "tls",
    [
        {"tls": {"secretName": "own"}},
        {"secretFiles": ["own"], "settings": {"tls_cert": "/etc/gateway-secrets/own/both.pem"}},
    ],
)
def test_all_that_calls_a_pod_follows_it_to_https(tls):
    enabled = {"enabled": True}
    chart = render(MINIMAL | tls | {"ingress": enabled, "serviceMonitor": enabled})
    (container,) = chart.pod()["spec"]["containers"]
    probes = [container[f"{kind}Probe"] for kind in ("startup", "liveness", "readiness")]
    assert {probe["httpGet"]["scheme"] for probe in probes} == {"HTTPS"}
    assert chart.get("Ingress")["metadata"]["annotations"][f"{NGINX}backend-protocol"] == "HTTPS"
    assert chart.get("Service")["spec"]["ports"][0]["appProtocol"] == "https"
    assert chart.get("ServiceMonitor")["spec"]["endpoints"][0]["scheme"] == "https"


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
    assert chart.get("ServiceMonitor")["spec"]["endpoints"][0]["tlsConfig"] == {"serverName": "llm"}
    for one in chart.pods():
        assert one["spec"]["enableServiceLinks"] is False
        assert one["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
