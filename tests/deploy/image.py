"""Follows the Dockerfile without a container engine.

Each stage is an empty folder that bubblewrap makes the root. This machine's /usr and /etc, and a
Python of the version that FROM names, stand in for the base image. Nothing runs as root.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from string import Template

from tests.support.gateway import REPOSITORY, Gateway
from tests.support.programs import program, unavailable
from tests.support.redis import free_port

_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ssl", "/etc/pki", "/etc/ca-certificates")
_LOOKUP = ("/etc/hosts", "/etc/resolv.conf", "/etc/nsswitch.conf", "/etc/ld.so.cache")
# How this machine reaches PyPI and the Hub.
_NETWORK = re.compile(r"PIP_.*|HF_ENDPOINT|HF_HUB_DISABLE_XET|SSL_CERT_.*|(?i:.*_proxy)")


def instructions():
    text = re.sub(r"(?m)^#.*\n", "", (REPOSITORY / "Dockerfile").read_text())
    return [line.split(None, 1) for line in text.replace("\\\n", "").splitlines() if line]


USER = int(dict(instructions())["USER"].split(":")[0])


def _give_to_user(folder):
    if os.getuid() == 0:
        for path in (folder, *folder.rglob("*")):
            os.lchown(path, USER, USER)


def _in_context(source):
    everything, *rules = re.findall(r"(?m)^[^#\n].*", (REPOSITORY / ".dockerignore").read_text())
    assert everything == "*" and f"!{source}" in rules, f".dockerignore hides {source}"
    return REPOSITORY / source


class Stage:
    def __init__(self, root, base):
        version = re.fullmatch(r"python:(\d\.\d+)-slim", base)[1]
        ask = [program(f"python{version}"), "-c", "import sys; print(sys.base_prefix)"]
        self._python = subprocess.check_output(ask, text=True).strip()
        self.root = root
        self.workdir = "/"
        self.env = {"PATH": "/base:/usr/bin:/bin", "HOME": "/"}
        self.declared = {}
        for name in ("tmp", "base"):
            (root / name).mkdir(parents=True)
        # bwrap would make these as root, and a build step may have to write there, as in /opt.
        self.path(self._python).parent.mkdir(parents=True, exist_ok=True)
        (root / "base/python").symlink_to(f"{self._python}/bin/python{version}")

    def path(self, inside):
        return self.root / Path(self.workdir, inside).relative_to("/")

    def command(self, argv, env=None, options=(), writable=False):
        """The root is read-only, unless this is a build step."""
        sandbox = [program("bwrap"), "--die-with-parent", "--unshare-pid", "--as-pid-1"]
        sandbox += ["--bind", self.root, "/", "--dev", "/dev", "--proc", "/proc", *options]
        # After the options, or a fresh /tmp would hide a Python that lies below /tmp.
        for path in (*_SYSTEM, *_LOOKUP, "/etc/pip.conf", self._python):
            sandbox += ["--dir", Path(path).parent, "--ro-bind-try", path, path]
        sandbox += ["--remount-ro", "/dev", "--chdir", self.workdir, "--clearenv"]
        if not writable:
            sandbox += ["--remount-ro", "/"]
        network = {name: value for name, value in os.environ.items() if _NETWORK.fullmatch(name)}
        for name, value in (network | self.env | (env or {})).items():
            sandbox += ["--setenv", name, value]
        if os.getuid() == 0:
            sandbox += ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]
            sandbox += ["--pdeathsig=keep"]
        return [*map(str, [*sandbox, *argv])]

    def run(self, argv, **how):
        command = self.command(argv, **how)
        return subprocess.run(command, capture_output=True, text=True, timeout=900)

    def copy(self, sources, target):
        for source in sources:
            if source.is_dir():
                ignore = shutil.ignore_patterns("__pycache__")
                shutil.copytree(source, self.path(target), symlinks=True, ignore=ignore)
            else:
                shutil.copy(source, self.path(target))

    def follow(self, verb, text, stages):
        match verb:
            case "ENV":
                for name, value in (word.split("=", 1) for word in shlex.split(text)):
                    self.env[name] = Template(value).substitute(self.env)
            case "WORKDIR":
                self.workdir = text
                self.path(".").mkdir()
            case "COPY" if text.startswith("--from="):
                origin, source, target = text.removeprefix("--from=").split()
                self.copy([stages[origin].path(source)], target)
            case "COPY":
                *sources, target = text.split()
                self.copy(map(_in_context, sources), target)
            case "RUN":
                _give_to_user(self.root)
                done = self.run(["sh", "-c", text], writable=True)
                assert done.returncode == 0, f"RUN {text}\n{done.stdout}{done.stderr}"
            case "ENTRYPOINT" | "CMD" | "HEALTHCHECK":
                self.declared[verb] = json.loads(text[text.index("[") :])
            case _:
                assert verb in ("USER", "EXPOSE"), f"these tests cannot follow {verb}"

    @contextmanager
    def start(self, args=(), env=None, mounts=None, tmp=True, isolated=False):
        """Like `docker run --read-only`: on a free loopback port, unless it has no network."""
        options = ["--perms", "1777", "--tmpfs", "/tmp"] if tmp else []
        for inside, outside in (mounts or {}).items():
            self.path(inside).mkdir(parents=True, exist_ok=True)
            options += ["--ro-bind", outside, inside]
        if isolated:
            options.append("--unshare-net")
        else:
            env = {"GATEWAY_HOST": "127.0.0.1", "GATEWAY_PORT": free_port()} | (env or {})
        argv = [*self.declared["ENTRYPOINT"], *(args or self.declared["CMD"])]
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


def build(folder):
    trial = subprocess.run([program("bwrap"), "--bind", "/", "/", "true"], capture_output=True)
    if trial.returncode:
        unavailable(f"bubblewrap cannot run here: {trial.stderr.decode()}")
    stages, stage = {}, None
    for verb, text in instructions():
        if verb == "FROM":
            base, _, name = text.partition(" AS ")
            stage = stages[name] = Stage(folder / f"stage-{len(stages)}", base)
        else:
            stage.follow(verb, text, stages)
    # Whatever the image needs must have been copied out of the earlier stages.
    for earlier in stages.values():
        if earlier is not stage:
            shutil.rmtree(earlier.root)
    return stage
