"""A real kube-apiserver, under the restricted Pod Security level, accepts what is shipped."""

import itertools

import pytest
import yaml

from tests.deploy import manual
from tests.deploy.cluster import CHART, EVERYTHING, MINIMAL, Manifests, render
from tests.support.gateway import REPOSITORY

# Makes the kind known. The Prometheus operator's own definition also checks the fields.
SERVICE_MONITORS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: ServiceMonitor, plural: servicemonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""
_numbers = itertools.count()


@pytest.fixture(scope="module", autouse=True)
def service_monitors(cluster):
    cluster.run("kubectl", "create", "-f", "-", text=SERVICE_MONITORS)
    cluster.run("kubectl", "wait", "--for=condition=Established", "-f", "-", text=SERVICE_MONITORS)


@pytest.fixture
def namespace(cluster):
    name = f"test-{next(_numbers)}"
    cluster.run("kubectl", "create", "namespace", name)
    cluster.restrict(name)
    return name


def assert_created(cluster, namespace, manifests):
    done = cluster.create(namespace, manifests)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(" created\n") == len(manifests) > 0


@pytest.mark.parametrize(
    ("release", "values"),
    [("gateway", MINIMAL), ("llm", EVERYTHING), ("3.1-" + "x" * 49, EVERYTHING)],
    ids=["minimal", "everything", "awkward-name"],
)
def test_the_chart_installs_and_its_pods_are_admitted(cluster, namespace, release, values):
    install = ["install", release, CHART, "--namespace", namespace, "--values", "-"]
    cluster.run("helm", *install, text=yaml.safe_dump(values))
    parts = [cluster.run("helm", "get", x, release, "-n", namespace) for x in ("manifest", "hooks")]
    assert_created(cluster, namespace, Manifests("\n".join(parts)).pods())


def test_no_field_of_the_chart_is_unknown(cluster, namespace):
    chart = render(EVERYTHING)
    for one in chart:
        one["metadata"]["namespace"] = namespace
    assert_created(cluster, namespace, chart)


@pytest.mark.parametrize(
    "path", sorted(REPOSITORY.glob("deploy/kubernetes/*")), ids=lambda p: p.name
)
def test_the_manifests_and_their_pods_are_admitted(cluster, namespace, path):
    manifests = Manifests(path.read_text())
    assert_created(cluster, namespace, [*manifests, *manifests.pods()])
    for service in manifests.of("Service"):
        assert manifests.selected(service["spec"]["selector"]) == [service["metadata"]["name"]]


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        ({"privileged": True, "allowPrivilegeEscalation": True}, 'PodSecurity "restricted'),
        ({"runAsNonRoot": False}, 'PodSecurity "restricted'),
        ({"readOnlyRoot": True}, "unknown field"),
    ],
)
def test_the_same_check_refuses_a_bad_pod(cluster, namespace, change, refusal):
    pod = render(MINIMAL).pods()[-1]
    pod["spec"]["containers"][0]["securityContext"] |= change
    done = cluster.create(namespace, [pod])
    assert done.returncode != 0
    assert refusal in done.stderr


def test_the_documented_commands(cluster, tmp_path):
    cluster.restrict("default")
    for name in ("helm", "deploy"):
        (tmp_path / name).symlink_to(REPOSITORY / name)
    examples = manual.blocks("deployment.md", "yaml")
    for name, values in zip(("values.yaml", "live.yaml", "tls.yaml"), examples, strict=True):
        (tmp_path / name).write_text(values)
    for command in manual.commands("deployment.md"):
        if command[0] in ("helm", "kubectl") and command[:2] != ["helm", "test"]:  # needs a node
            cluster.run(*command, cwd=tmp_path)
    deployments = cluster.run("kubectl", "get", "deployments", "-o", "name")
    assert "deployment.apps/gateway-redis\n" in deployments
