"""Finds the real programs that tests drive. scripts/test installs them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

import pytest

ENVIRONMENT = Path(sys.prefix)
PYENV = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
IN_CI = os.environ.get("CI", "").lower() not in ("", "0", "false")


def unavailable(reason: str) -> NoReturn:
    """Skips the test. Under CI it fails, so that a broken install cannot pass as green."""
    if IN_CI:
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def program(name: str) -> str:
    if name == "python{}.{}".format(*sys.version_info):
        return sys.executable
    tools = sorted(map(str, ENVIRONMENT.glob("tools/*/bin")))
    pyenv = sorted(map(str, PYENV.glob("versions/*/bin"))) if name.startswith("python3.") else []
    found = shutil.which(name, path=os.pathsep.join([*tools, *pyenv, *os.get_exec_path()]))
    if not found or _is_dead_shim(found):
        unavailable(f"{name} is not installed; scripts/test --all installs it")
    return found


def _is_dead_shim(path: str) -> bool:
    """pyenv and its like keep a shim for a version that is not in use, and it only fails."""
    if "/shims/" not in path:
        return False
    return subprocess.run([path, "--version"], capture_output=True).returncode != 0
