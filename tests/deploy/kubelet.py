"""Does a kubelet's work for the gateway's container. Service names become loopback ports."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path


def relocate(text, addresses):
    for name, address in addresses.items():
        text = text.replace(name, address.split("//")[1])
    return text


class Kubelet:
    def __init__(self, folder, read, addresses):
        """`read(kind, name)` gives the entries of a ConfigMap or a Secret, as text."""
        self._folder, self._read, self._addresses = folder, read, addresses
        self._volumes = []

    @contextmanager
    def run(self, image, pod, more_mounts):
        (container,) = pod["spec"]["containers"]
        env = {}
        for one in container.get("env", []):
            secret = one["valueFrom"]["secretKeyRef"]
            env[one["name"]] = self._read("Secret", secret["name"])[secret["key"]]
        assert not any("subPath" in mount for mount in container["volumeMounts"])
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        mounts = {one["mountPath"]: volumes[one["name"]] for one in container["volumeMounts"]}
        tmp = "emptyDir" in mounts.pop("/tmp")
        self._volumes = [*mounts.values()]
        self.update_volumes()
        folders = {path: self._folder / volume["name"] for path, volume in mounts.items()}
        args = [relocate(word, self._addresses) for word in container["args"]]
        with image.start(args, env, folders | more_mounts, tmp) as gateway:
            gateway.wait_until_ready()
            for probe in (one["httpGet"] for name, one in container.items() if "Probe" in name):
                scheme = probe.get("scheme", "HTTP").lower()
                url = gateway.http.base_url.copy_with(scheme=scheme, path=probe["path"])
                assert gateway.http.get(url).status_code == 200
            yield gateway

    def update_volumes(self):
        for volume in self._volumes:
            if "secret" in volume:
                files = self._read("Secret", volume["secret"]["secretName"])
            else:
                files = self._read("ConfigMap", volume["configMap"]["name"])
            moved = {name: relocate(text, self._addresses) for name, text in files.items()}
            _project(self._folder / volume["name"], moved)


def _project(volume, files):
    """Each file is a link through `..data`, and one rename points that at a new folder."""
    volume.mkdir(exist_ok=True)
    data = volume / "..data"
    old = data.resolve() if data.exists() else None
    if old and files == {path.name: path.read_text() for path in old.iterdir()}:
        return
    new = Path(tempfile.mkdtemp(prefix="..", dir=volume))
    new.chmod(0o755)
    for name, text in files.items():
        (new / name).write_text(text)
    (volume / "..data_tmp").symlink_to(new.name)
    (volume / "..data_tmp").rename(data)
    for name in files:
        if not (volume / name).is_symlink():
            (volume / name).symlink_to(f"..data/{name}")
    if old:
        shutil.rmtree(old)
