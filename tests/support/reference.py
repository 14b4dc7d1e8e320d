"""Runs other people's implementations, whose pins clash with the gateway's, in their own venv."""

import json
import subprocess
import textwrap
from typing import Any

from tests.support.programs import ENVIRONMENT, unavailable

# Whatever the snippet prints goes to stderr, which keeps stdout for the result.
_RUNNER = """
import contextlib, json, sys
code, data = json.load(sys.stdin)
scope = {"data": data}
with contextlib.redirect_stdout(sys.stderr):
    exec(code, scope)
json.dump(scope["result"], sys.stdout)
"""


def reference_program(name: str) -> str:
    path = ENVIRONMENT / "reference" / "bin" / name
    if not path.exists():
        unavailable(f"the reference environment has no {name}; scripts/test --all builds it")
    return str(path)


def run_reference(code: str, data: Any = None) -> Any:
    """Runs `code` with the variable `data`, and returns its variable `result`. Both are JSON."""
    done = subprocess.run(
        [reference_program("python"), "-I", "-c", _RUNNER],
        input=json.dumps([textwrap.dedent(code), data]),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"the reference snippet failed:\n{done.stderr}"
    return json.loads(done.stdout)
