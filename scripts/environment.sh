# Sourced by the other scripts, after they set $root. Builds the Python environments.

venv="$root/.venv"

say() { printf '%s\n' "$*" >&2; }
die() { say "$*"; exit 1; }

recent_enough() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }

find_python() {
    if [ -n "${PYTHON:-}" ]; then
        recent_enough "$PYTHON" || die "PYTHON=$PYTHON is not Python 3.11 or newer."
        echo "$PYTHON"
        return
    fi
    for candidate in python3 python3.14 python3.13 python3.12 python3.11 python; do
        if recent_enough "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    die "Python 3.11 or newer is needed, and python3 is $(python3 -V 2>/dev/null || echo missing)." \
        "Install one, or set PYTHON to its path."
}

# make_venv FOLDER
make_venv() {
    if [ -x "$1/bin/python" ]; then
        recent_enough "$1/bin/python" || die "$1 has a Python older than 3.11. Delete that folder."
        # An interrupted run leaves a venv without pip, and so does uv.
        "$1/bin/python" -c 'import pip' 2>/dev/null || "$1/bin/python" -m ensurepip >&2
        return
    fi
    [ ! -L "$1/bin/python" ] || die "The Python that made $1 is gone. Delete that folder."
    python=$(find_python) || exit 1
    "$python" -c 'import venv, ensurepip' 2>/dev/null ||
        die "$python has no venv module. On Debian or Ubuntu: sudo apt install python3-venv"
    "$python" -m venv "$1"
}

# install FOLDER STAMP PIP_ARGUMENTS...: does nothing while the pins are those of the last run.
install() {
    folder=$1 stamp="$1/.installed-$2"
    shift 2
    pins=$({ echo "$root"; cat "$root/pyproject.toml" "$root"/requirements*.txt; } | cksum)
    if [ -x "$folder/bin/python" ] && [ "$(cat "$stamp" 2>/dev/null)" = "$pins" ]; then
        return
    fi
    make_venv "$folder"
    say "Installing packages into $folder"
    (cd "$root" && "$folder/bin/python" -m pip install \
        --quiet --disable-pip-version-check --prefer-binary "$@" >&2) ||
        die "pip failed; its message is above. Run this command again once that is fixed."
    echo "$pins" >"$stamp"
}

install_gateway() { install "$venv" gateway -c requirements-dev.txt -e '.[local]'; }
install_dev_tools() { install "$venv" dev -r requirements-dev.txt -e '.[local]'; }
# The pins are complete, and pip would refuse what scripts/pins/reference-overrides.in allows.
install_reference() {
    install "$venv/reference" reference --no-deps \
        -r requirements-reference.txt -r requirements-templates.txt
}
