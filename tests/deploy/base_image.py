"""The files of a stand-in for python:3.X-slim, so that the tests need no registry.

It has this machine's Python of that version in /usr/local, the libraries that it and manylinux
wheels load, a shell and a few tools, and what the machine needs to reach PyPI. Like the real one,
it has no compiler.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

from tests.support.programs import program

PATH = "/usr/local/bin:/usr/bin:/bin"
_TOOLS = ("chmod", "sh", "seq", "setpriv", "sleep", "touch")
_FOR_WHEELS = re.compile(r"lib(stdc\+\+|gcc_s|pthread|dl|rt|util|resolv|nss_dns|nss_files)\.so\.\d")
_NETWORK_FILES = ("/etc/pip.conf", "/etc/ssl/certs/ca-certificates.crt")
_NETWORK_VARIABLES = re.compile(r"PIP_.*|HF_ENDPOINT|HF_HUB_.*|SSL_CERT_FILE|(?i:.*_proxy)")
_UNUSED = shutil.ignore_patterns("test", "site-packages", "config-3*", "idlelib", "*.opt-?.pyc")


def network_variables():
    return {name: os.environ[name] for name in filter(_NETWORK_VARIABLES.fullmatch, os.environ)}


def write_base(root, version):
    ask = "import os, sys; print(os.path.realpath(sys.executable), os.path.dirname(os.__file__))"
    python, library = _output(program(f"python{version}"), "-c", ask).split()
    shutil.copytree(library, root / f"usr/local/lib/python{version}", ignore=_UNUSED)
    _copy(python, root, f"/usr/local/bin/python{version}")
    (root / "usr/local/bin/python").symlink_to(f"python{version}")

    tools = [program(name) for name in _TOOLS]
    for tool in tools:
        _copy(tool, root, f"/bin/{Path(tool).name}")
    _copy_libraries([python, *Path(library).glob("lib-dynload/*.so"), *tools], root)

    certificates = [os.environ.get(name, "") for name in ("PIP_CERT", "SSL_CERT_FILE")]
    for path in filter(os.path.isfile, [*_NETWORK_FILES, *certificates]):
        _copy(path, root, path)
    (root / "etc").mkdir(exist_ok=True)
    (root / "etc/passwd").write_text("root:x:0:0:root:/root:/bin/sh\n")
    for name, mode in (("root", 0o700), ("tmp", 0o1777), (".", 0o755)):
        (root / name).mkdir(exist_ok=True)
        (root / name).chmod(mode)


def _copy_libraries(binaries, root):
    listing = _output("ldd", *binaries)
    loaded = dict(re.findall(r"(?m)^\s(\S+) => (/\S+)", listing))
    system = Path(loaded["libc.so.6"]).parent
    loaded |= {path.name: path for path in system.iterdir() if _FOR_WHEELS.fullmatch(path.name)}
    for name, path in loaded.items():
        _copy(path, root, system / name)
    loader = re.search(r"(?m)^\s(/\S+) \(", listing)[1]
    _copy(loader, root, loader)


def _copy(source, root, inside):
    target = root / Path(inside).relative_to("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def _output(*command):
    return subprocess.check_output(command, text=True)
