"""Helm and kubectl change a release on a real API server, while its pod runs from the image."""

import base64
import json
import ssl

import pytest
import yaml

from tests.deploy import manual
from tests.deploy.cluster import CHART, Manifests
from tests.deploy.kubelet import Kubelet, relocate
from tests.fleet.test_backend_tls import PRIVATE, SecureTgi, server_context
from tests.support.backends.script import Gate
from tests.support.served import Served

pytestmark = pytest.mark.timeout(1200)

_, LIVE, TLS = map(yaml.safe_load, manual.blocks("deployment.md", "yaml"))


class Release:
    def __init__(self, cluster, namespace):
        self._cluster, self._where = cluster, ["--namespace", namespace]
        cluster.run("kubectl", "create", "namespace", namespace)

    def upgrade(self, values):
        command = ["upgrade", "--install", "gateway", CHART, *self._where, "--values", "-"]
        self._cluster.run("helm", *command, text=yaml.safe_dump(values))

    def set_secret(self, name, entries):
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}}
        text = json.dumps(secret | {"stringData": entries})
        self._cluster.run("kubectl", "apply", *self._where, "-f", "-", text=text)

    def get(self, kind, name="gateway"):
        return json.loads(self._cluster.run("kubectl", "get", kind, name, *self._where, "-ojson"))

    def read(self, kind, name):
        data = self.get(kind, name)["data"]
        if kind == "Secret":
            return {entry: base64.b64decode(value).decode() for entry, value in data.items()}
        return data

    def pod(self):
        """Kubernetes replaces the pods exactly when this changes."""
        return self.get("Deployment")["spec"]["template"]

    def test_command(self):
        hooks = Manifests(self._cluster.run("helm", "get", "hooks", "gateway", *self._where))
        return hooks.get("Pod", "gateway-test")["spec"]["containers"][0]["command"]


def with_settings(values, **settings):
    return values | {"settings": values["settings"] | settings}


def test_settings_and_keys_change_under_a_running_stream(cluster, image, tgi, tokenizer, tmp_path):
    release = Release(cluster, "live")
    kubelet = Kubelet(tmp_path, release.read, {"chat:8080": tgi.url})
    release.set_secret("gateway-keys", {"team": "old"})
    release.upgrade(LIVE)
    pod = release.pod()

    def status(key, model="chat"):
        headers = {"authorization": f"Bearer {key}"}
        return gateway.http.get(f"/v1/models/{model}", headers=headers).status_code

    def until(condition, what):
        kubelet.update_volumes()
        gateway.wait_for(condition, what)

    with kubelet.run(image, pod, tokenizer) as gateway:
        tgi.play("Hello", gate := Gate(), " world")
        with Served(gateway, tgi, "chat", {"authorization": "Bearer old"}).open_stream() as stream:
            stream.read_text("Hello")
            release.set_secret("gateway-keys", {"team": "old\nnew"})
            until(lambda: status("new") == status("old") == 200, "both keys")
            release.set_secret("gateway-keys", {"team": "new"})
            until(lambda: status("old") == 401, "the end of the old key")
            gate.open()
            assert stream.finish().text == "Hello world"

        (chat,) = LIVE["settings"]["models"]
        release.upgrade(with_settings(LIVE, models=[chat, chat | {"name": "added"}]))
        until(lambda: status("new", "added") == 200, "the added model")

        release.upgrade(with_settings(LIVE, retries="many"))
        until(lambda: gateway.metric("gateway_last_reload_successful") == 0, "the rejection")
        assert status("new", "added") == 200
        assert release.pod() == pod

    release.upgrade(with_settings(LIVE, log_format="plain"))
    assert release.pod() != pod


@pytest.fixture
def secure_tgi():
    """It demands a client certificate."""
    with SecureTgi(server_context()) as backend:
        backend.info = {"model_id": "/tokenizer"}
        yield backend


def test_tls_on_both_sides(cluster, image, secure_tgi, tokenizer, tmp_path):
    release = Release(cluster, "tls")
    kubelet = Kubelet(tmp_path, release.read, {"chat:8080": secure_tgi.url})

    def issue(secret):
        issued = PRIVATE.issue_cert("127.0.0.1")
        pems = {"tls.crt": issued.cert_chain_pems[0], "tls.key": issued.private_key_pem}
        pems["ca.crt"] = PRIVATE.cert_pem
        release.set_secret(secret, {name: pem.bytes().decode() for name, pem in pems.items()})
        return pems["tls.crt"].bytes().decode()

    first = issue("gateway-tls")
    issue("backend-tls")
    release.upgrade(TLS | {"backends": ["https://chat:8080"]})
    with kubelet.run(image, release.pod(), tokenizer) as gateway:
        address = (gateway.http.base_url.host, gateway.http.base_url.port)
        assert ssl.get_server_certificate(address) == first
        assert Served(gateway, secure_tgi).chat().text == "Hello world"
        helm_test = [relocate(one, {"gateway:8000": gateway.url}) for one in release.test_command()]
        for check in (helm_test, image.health_check):
            assert image.run(check, env=gateway.env).returncode == 0
        second = issue("gateway-tls")
        kubelet.update_volumes()
        gateway.wait_for(lambda: ssl.get_server_certificate(address) == second, "the renewal")
