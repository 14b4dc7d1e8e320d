"""The image starts from the arguments, variables and files that each deployment gives it."""

import json
import signal
import subprocess

import pytest
import yaml

from tests.deploy import manual
from tests.deploy.cluster import Manifests, render
from tests.deploy.kubelet import Kubelet, relocate
from tests.support.backends.script import Gate
from tests.support.gateway import REPOSITORY
from tests.support.programs import program
from tests.support.redis import run_redis
from tests.support.served import Served
from tests.support.waiting import DEADLINE, eventually

pytestmark = pytest.mark.timeout(1200)

SECRETS = {"gateway": {"api-keys": "first,second\n", "backend-token": "token", "team": "third"}}
KEY = {"authorization": "Bearer second"}


@pytest.fixture
def run_pod(image, tokenizer, tmp_path):
    def run(manifests, name, addresses):
        def read(kind, name):
            return SECRETS[name] if kind == "Secret" else manifests.get(kind, name)["data"]

        return Kubelet(tmp_path, read, addresses).run(image, manifests.pod(name), tokenizer)

    return run


def test_the_chart_with_backends_alone(image, run_pod, tgi):
    chart = render({"backends": ["http://tgi:8080"]})
    (test,) = chart.get("Pod", "gateway-test")["spec"]["containers"]

    with run_pod(chart, "gateway", {"tgi:8080": tgi.url}) as gateway:
        helm_test = [relocate(word, {"gateway:8000": gateway.url}) for word in test["command"]]
        assert image.run(helm_test).returncode == 0
        served, gate = Served(gateway, tgi), Gate()
        tgi.play_each(["Hello", gate, " world"], ["Late"])
        with served.open_stream() as stream:
            stream.read_text("Hello")
            gateway.signal(signal.SIGTERM)
            gateway.wait_for(lambda: not gateway.is_ready(), "the drain")
            assert served.chat("In the drain delay").text == "Late"
            assert image.run(helm_test).returncode == 1
            gate.open()
            assert stream.finish().text == "Hello world"
        assert gateway.process.wait(DEADLINE) == 0


def test_the_chart_with_the_documented_values(run_pod, tgi):
    values = manual.blocks("deployment.md", "yaml")[0]
    chart = render(yaml.safe_load(values))
    (container,) = chart.pod("gateway-redis")["spec"]["containers"]
    with run_redis(*container["args"]) as redis:
        addresses = {"chat:8080": tgi.url, "code:8080": tgi.url, "gateway-redis:6379": redis.url}
        with run_pod(chart, "gateway", addresses) as gateway:
            gateway.wait_for(lambda: gateway.stderr.count("Dialect:") == 2, "both models")
            assert Served(gateway, tgi, "code").chat().status == 401
            assert Served(gateway, tgi, "code", KEY).chat("Hi", temperature=0).status == 200
            assert tgi.call.prompt == "user: Hi\nassistant:"
            eventually(redis.client.dbsize, "the cached answer")
            team = {"authorization": "Bearer third"}
            assert Served(gateway, tgi, "chat", team).chat().text == "Hello world"
            assert Served(gateway, tgi, "code", team).chat().status == 403


@pytest.mark.parametrize(
    ("file", "name", "backend"),
    [("sidecar.yaml", "model", "127.0.0.1:8080"), ("headless.yaml", "gateway", "tgi:8080")],
)
def test_the_manifests(run_pod, tgi, file, name, backend):
    manifests = Manifests((REPOSITORY / "deploy/kubernetes" / file).read_text())
    with run_pod(manifests, name, {backend: tgi.url}) as gateway:
        assert Served(gateway, tgi).chat().status == 401
        assert Served(gateway, tgi, headers=KEY).chat().text == "Hello world"


def test_compose(image, tgi, tokenizer):
    (up,) = (one for one in manual.commands("deployment.md") if one[:2] == ["docker", "compose"])
    command = [program("docker-compose"), *up[2 : up.index("up")], "config", "--format", "json"]
    parsed = subprocess.check_output(command, cwd=REPOSITORY, env={"GATEWAY_API_KEY": "second"})
    services = json.loads(parsed)["services"]
    for volume in (one for service in services.values() for one in service.get("volumes", [])):
        assert volume["type"] == "volume" or (REPOSITORY / volume["source"]).exists()
    service = services["gateway"]
    assert service["build"]["context"] == str(REPOSITORY)
    env = {name: value for name, value in service["environment"].items() if value}
    with run_redis(*services["redis"]["command"]) as redis:
        addresses = {"tgi:8080": tgi.url, "redis:6379": redis.url}
        args = [relocate(word, addresses) for word in service["command"]]
        with image.start(args, env, tokenizer, tmp="/tmp" in service["tmpfs"]) as gateway:
            gateway.wait_until_ready()
            assert Served(gateway, tgi).chat().status == 401
            assert Served(gateway, tgi, headers=KEY).chat().text == "Hello world"
            eventually(redis.client.dbsize, "the cached answer")


@pytest.mark.parametrize(("file", "name"), [("sidecar.yaml", "model"), ("headless.yaml", "tgi")])
def test_tgi_can_write_its_tokenizer_into_its_working_folder(file, name):
    pod = Manifests((REPOSITORY / "deploy/kubernetes" / file).read_text()).pod(name)["spec"]
    (tgi,) = [one for one in pod.get("initContainers", pod["containers"]) if one["name"] == "tgi"]
    scratch = {volume["name"] for volume in pod["volumes"] if "emptyDir" in volume}
    writable = {mount["mountPath"] for mount in tgi["volumeMounts"] if mount["name"] in scratch}
    assert tgi.get("workingDir") in writable
