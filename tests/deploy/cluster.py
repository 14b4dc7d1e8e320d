"""Helm, and a real kube-apiserver on loopback. It has no nodes, so no pod ever runs."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

import yaml

from tests.support.gateway import REPOSITORY
from tests.support.programs import program
from tests.support.redis import free_port
from tests.support.waiting import eventually

CHART = REPOSITORY / "helm"
MINIMAL = {"backends": ["http://tgi:8080"]}
EVERYTHING = yaml.safe_load((REPOSITORY / "tests/deploy/every-value.yaml").read_text())


def helm(*args, values):
    """For the commands that need no cluster."""
    command = [program("helm"), *map(str, args), "--values", "-"]
    options = {"env": {"KUBECONFIG": os.devnull}, "capture_output": True, "text": True}
    return subprocess.run(command, input=yaml.safe_dump(values), **options)


def render(values, release="gateway"):
    done = helm("template", release, CHART, values=values)
    assert done.returncode == 0, done.stderr
    return Manifests(done.stdout)


class Manifests(list):
    def __init__(self, text):
        super().__init__(filter(None, yaml.safe_load_all(text)))

    def of(self, kind):
        return [one for one in self if one["kind"] == kind]

    def get(self, kind, name="gateway"):
        (found,) = (one for one in self.of(kind) if one["metadata"]["name"] == name)
        return found

    def pod(self, name="gateway"):
        return self.get("Deployment", name)["spec"]["template"]

    def pods(self):
        """Pod Security refuses only Pods; of a Deployment it merely warns."""
        return self.of("Pod") + [
            {
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {"name": name} | self.pod(name)["metadata"],
                "spec": self.pod(name)["spec"],
            }
            for name in (one["metadata"]["name"] for one in self.of("Deployment"))
        ]

    def selected(self, labels):
        """The names of the pods that a selector matches."""
        metadata = [pod["metadata"] for pod in self.pods()]
        return [one["name"] for one in metadata if labels.items() <= one["labels"].items()]


class Cluster:
    def __init__(self, folder):
        self._folder = folder

    def attempt(self, name, *args, text=None, cwd=None):
        env = {"KUBECONFIG": str(self._folder / "kubeconfig"), "HOME": str(self._folder)}
        command = [program(name), *map(str, args)]
        return subprocess.run(command, input=text, env=env, cwd=cwd, capture_output=True, text=True)

    def run(self, *command, **how):
        done = self.attempt(*command, **how)
        assert done.returncode == 0 and "Warning" not in done.stderr, f"{command}\n{done.stderr}"
        return done.stdout

    def create(self, namespace, manifests):
        strict = ["--validate=strict", "--warnings-as-errors", "--namespace", namespace]
        text = yaml.safe_dump_all(manifests)
        return self.attempt("kubectl", "create", *strict, "--filename", "-", text=text)

    def restrict(self, namespace):
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        self.run("kubectl", "label", "namespace", namespace, *levels)
        # A controller would make this one.
        self.run("kubectl", "create", "serviceaccount", "default", "--namespace", namespace)


@contextmanager
def background(command, log):
    with log.open("wb") as output:
        process = subprocess.Popen([*map(str, command)], stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def _write_credentials(folder, port):
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    generate = [program("openssl"), "genrsa", "-out", folder / "accounts.key", "2048"]
    subprocess.run(generate, check=True, capture_output=True)
    server = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": str(folder / "apiserver.crt"),
    }
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(config))


@contextmanager
def run_cluster(folder):
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port = free_port()
    _write_credentials(folder, port)
    etcd = [program("etcd"), f"--data-dir={folder}/etcd", f"--listen-peer-urls={peers}"]
    etcd += [f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"]
    apiserver = [
        program("kube-apiserver"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
        *(f"--etcd-servers={clients}", f"--cert-dir={folder}", "--endpoint-reconciler-type=none"),
        *(f"--token-auth-file={folder}/tokens.csv", "--authorization-mode=RBAC"),
        *(f"--service-account-{use}-file={folder}/accounts.key" for use in ("key", "signing-key")),
        *("--service-account-issuer=test", "--service-cluster-ip-range=10.0.0.0/24"),
        "--allow-privileged",  # so that nothing but Pod Security refuses a privileged Pod
    ]
    cluster, log = Cluster(folder), folder / "apiserver.log"
    with ExitStack() as stack:
        stack.enter_context(background(etcd, folder / "etcd.log"))
        process = stack.enter_context(background(apiserver, log))

        def ready():
            assert process.poll() is None, log.read_text()
            return cluster.attempt("kubectl", "get", "--raw", "/readyz").returncode == 0

        eventually(lambda: "Serving securely" in log.read_text() or process.poll(), "a port", 120)
        eventually(ready, "kube-apiserver", 120)
        yield cluster
