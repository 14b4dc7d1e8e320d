# Sourced by scripts/test, after environment.sh. Installs what programs.txt lists.

in_ci() {
    case "${CI:-}" in "" | 0 | [Ff]alse | FALSE) return 1 ;; esac
}

# A laptop goes on and skips the tests concerned. CI may not.
missing() {
    if in_ci; then die "Error: $*"; fi
    say "Warning: $* The tests that need it will be skipped."
}

# Looks where tests/support/programs.py does.
have_program() {
    case "$1" in python3.*)
        for python in "$venv/bin/$1" "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin/"$1"; do
            [ ! -x "$python" ] || return 0
        done
        ;;
    esac
    for tool in "$venv"/tools/*/bin/"$1"; do
        [ ! -x "$tool" ] || return 0
    done
    found=$(command -v "$1") || return 1
    # pyenv and its like keep a shim for a version that is not in use, and it only fails.
    case "$found" in */shims/*) "$found" --version >/dev/null 2>&1 ;; esac
}

from_debian() {
    [ "$1" != - ] && command -v apt-get >/dev/null || return 1
    as_root=
    if [ "$(id -u)" != 0 ]; then
        sudo -n true 2>/dev/null || return 1
        as_root="sudo -n"
    fi
    say "Installing $1 with apt-get"
    # One unreachable source fails the update, and the package may still be there.
    $as_root apt-get -qq update || true
    $as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq install --no-install-recommends "$1" >/dev/null
}

from_conda_forge() {
    [ "$1" != - ] || return 1
    conda=$(command -v micromamba || command -v mamba || command -v conda) || return 1
    prefix="$venv/tools/${1%%[=<>]*}"
    case "$1" in python=*) prefix="$prefix${1#*=}" ;; esac # several versions side by side
    say "Installing $1 from conda-forge into $prefix"
    rm -rf "$prefix" # what an interrupted install left
    "$conda" create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$1" >&2
}

# install_programs all|small
install_programs() {
    while read -r name size debian conda_forge <&3; do
        case "$name" in "" | "#"*) continue ;; esac
        if [ "$size" = big ] && [ "$1" != all ]; then continue; fi
        if have_program "$name"; then continue; fi
        from_debian "$debian" || from_conda_forge "$conda_forge" ||
            missing "could not install $name. Put it on PATH, or install micromamba."
    done 3<"$root/scripts/programs.txt"
}

# Here rather than in a fixture, where a slow download would run into the tests' time limit.
fetch_model() {
    "$venv/bin/python" - <<'PYTHON' || missing "could not get the test model."
import sys

from gateway.core.errors import SetupError
from gateway.local import DEFAULT_MODEL
from gateway.local.weights import find_model

try:
    find_model(DEFAULT_MODEL)
except SetupError as error:
    sys.exit(str(error))
PYTHON
}
