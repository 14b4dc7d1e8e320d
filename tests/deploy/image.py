"""Builds the Dockerfile with buildah, on a stand-in for its base, and runs the image.

buildah's chroot isolation has no read-only root and no process 1, which Kubernetes gives. So most
tests start the built image's files with bubblewrap, as the image's own configuration says.
"""

import json
import os
import re
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.deploy import manual
from tests.deploy.base_image import PATH, network_variables, write_base
from tests.support.gateway import REPOSITORY, Gateway
from tests.support.programs import program, unavailable
from tests.support.redis import free_port


class Buildah:
    """Keeps its images in `folder`."""

    def __init__(self, folder):
        self._command = [program("buildah"), f"--root={folder}/images", f"--runroot={folder}/run"]
        if os.getuid():  # an ordinary user's overlay is mounted where only buildah sees it
            self._command.append("--storage-driver=vfs")

    def __call__(self, *args):
        env = os.environ | {"BUILDAH_ISOLATION": "chroot", "BUILDAH_FORMAT": "docker"}
        command = [*self._command, *map(str, args)]
        done = subprocess.run(command, cwd=REPOSITORY, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"buildah {args[0]}\n{done.stdout}{done.stderr}"
        return done.stdout.strip()


@contextmanager
def build(folder):
    trial = subprocess.run([program("bwrap"), "--bind", "/", "/", "true"], capture_output=True)
    if trial.returncode:
        unavailable(f"bubblewrap cannot run here: {trial.stderr.decode()}")
    buildah = Buildah(folder)
    (documented,) = (one for one in manual.commands("deployment.md") if one[1] == "build")
    try:
        for base in {*re.findall(r"(?m)^FROM (\S+)", (REPOSITORY / "Dockerfile").read_text())}:
            _stand_in_for(base, buildah)
        buildah("bud", "--pull-never", *documented[2:])
        yield Image(buildah, documented[documented.index("-t") + 1])
    finally:
        buildah("rm", "--all")
        buildah("rmi", "--all")


def _stand_in_for(base, buildah):
    container = buildah("from", "scratch")
    write_base(Path(buildah("mount", container)), re.fullmatch(r"python:(3\.\d+)-slim", base)[1])
    variables = network_variables() | {"PATH": PATH}
    buildah("config", *(f"--env={name}={value}" for name, value in variables.items()), container)
    buildah("run", container, "python", "-m", "ensurepip")
    buildah("commit", "--rm", container, f"docker.io/library/{base}")


class Image:
    def __init__(self, buildah, name):
        self._buildah = buildah
        self._container = buildah("from", "--pull-never", name)
        self.root = Path(buildah("mount", self._container))
        self.config = json.loads(buildah("inspect", "--type=image", name))["Docker"]["config"]
        self.health_check = self.config["Healthcheck"]["Test"][1:]

    def run_with_buildah(self, *argv):
        return self._buildah("run", self._container, "--", *argv)

    def command(self, argv, env=None, options=()):
        sandbox = [program("bwrap"), "--die-with-parent", "--unshare-pid", "--as-pid-1"]
        sandbox += ["--bind", self.root, "/", "--dev", "/dev", "--proc", "/proc", *options]
        for path in ("/etc/hosts", "/etc/resolv.conf"):
            sandbox += ["--ro-bind-try", path, path]
        sandbox += ["--remount-ro", "/dev", "--remount-ro", "/", "--clearenv"]
        sandbox += ["--chdir", self.config["WorkingDir"] or "/"]
        own = dict(variable.split("=", 1) for variable in self.config["Env"])
        for name, value in ({"HOME": "/"} | own | (env or {})).items():
            sandbox += ["--setenv", name, value]
        if os.getuid() == 0:
            user, group = self.config["User"].split(":")
            sandbox += ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"]
            sandbox += ["--pdeathsig=keep"]
        return [*map(str, [*sandbox, *argv])]

    def run(self, argv, **how):
        command = self.command(argv, **how)
        return subprocess.run(command, capture_output=True, text=True, timeout=900)

    @contextmanager
    def start(self, args=(), env=None, mounts=None, tmp=True, isolated=False):
        """Like `docker run --read-only`: on a free loopback port, unless it has no network."""
        options = ["--perms", "1777", "--tmpfs", "/tmp"] if tmp else []
        for inside, outside in (mounts or {}).items():
            (self.root / inside.lstrip("/")).mkdir(parents=True, exist_ok=True)
            options += ["--ro-bind", outside, inside]
        if isolated:
            options.append("--unshare-net")
        else:
            env = {"GATEWAY_HOST": "127.0.0.1", "GATEWAY_PORT": free_port()} | (env or {})
        argv = [*self.config["Entrypoint"], *(args or self.config["Cmd"])]
        with tempfile.TemporaryDirectory(prefix="container-") as name:
            container = Container(self, argv, env, options, Path(name))
            try:
                yield container
            finally:
                with suppress(ProcessLookupError):
                    container.signal(signal.SIGKILL)
                container.close()


class Container(Gateway):
    def __init__(self, image, argv, env, options, folder):
        self.env = env
        reader, writer = os.pipe()
        command = image.command(argv, env, [*options, "--info-fd", writer])
        with (folder / "stdout").open("wb") as stdout, (folder / "stderr").open("wb") as stderr:
            process = subprocess.Popen(command, stdout=stdout, stderr=stderr, pass_fds=[writer])
        os.close(writer)
        super().__init__(process, folder)
        with open(reader) as info:
            self.pid = json.load(info)["child-pid"]

    def signal(self, number):
        """Goes to process 1, as a container engine sends it."""
        if self.process.poll() is None:
            os.kill(self.pid, number)
