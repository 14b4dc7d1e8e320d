"""What a reload makes of a changed file, and the settings that it brought."""

import os
from hashlib import sha256
from pathlib import Path

import pytest

from gateway.access.keys import Keyring
from gateway.config.changes import without_restart
from gateway.config.cuts import secret_cut, settings_cut
from gateway.config.files import Files
from gateway.config.sources import load_settings, settings_from
from gateway.core.errors import SetupError

FILE = """\
models:
  - name: a
    backends: [a]
keys:
  - name: first
    key: one
    models: [a]
  # for the trial
  - name: second
    key: two
    requests_per_minute: 600
"""


def test_no_cut_passes_but_the_two_that_an_edit_makes_as_well():
    passing = {
        FILE[size:] for size in range(len(FILE)) if not settings_cut(FILE, FILE[:size], True)
    }
    entry = FILE[FILE.index("  - name: second") :]
    assert passing == {"    requests_per_minute: 600\n", entry, f"  # for the trial\n{entry}"}


def test_with_an_end_mark_no_cut_passes_however_it_was_written():
    marked = FILE + "...\n"
    assert all(settings_cut(marked, marked[:size], False) for size in range(len(marked) - 1))
    assert not settings_cut(marked, "backends: [b]\n...\n# by Helm\n", True)


@pytest.mark.parametrize(
    ("before", "now", "in_place", "cut"),
    [
        (FILE, FILE[: FILE.index("    models")], False, False),
        (FILE, FILE[: FILE.index("    models")] + "# end\n", True, False),
        (FILE, FILE.replace("one", "1").removesuffix("00\n"), True, True),
        (FILE.rstrip(), FILE.replace("one", "1").rstrip(), True, False),
        (FILE, "cache: off\n" + FILE[: FILE.index("  - name: first")], True, True),
        (FILE, "cache: off\n" + FILE[: FILE.index("  - name: second")], True, False),
        (FILE, FILE[FILE.index("keys") :] + "models:\n    backends: [a]\n", True, False),
        (FILE.rstrip(), FILE.removesuffix("0\n"), True, True),
        (FILE, FILE.replace("    models: [a]\n", "").rstrip(), True, False),
        (FILE, '{"backends": ["a"], "api_keys": ["one"]}', True, False),
        ("keys:\n- name: a\n- name: b\n  models:\n  - m\n", "keys:\n- name: a\n", True, False),
        ("keys:\n- name: a\n- name: b\n- name: c\n", "keys:\n- name: a\n", True, True),
        ("keys:\n- name: a\n  key:\n  - old\n  - new\n", "keys:\n- name: a\n", True, False),
    ],
)
def test_edits_and_cuts(before, now, in_place, cut):
    assert bool(settings_cut(before, now, in_place)) == cut


@pytest.mark.parametrize(
    ("now", "cut"), [("sk-old\nsk-", True), ("sk-old", False), ("sk-old\n", False), ("sk-3", False)]
)
def test_the_beginning_of_a_key_is_no_key(now, cut):
    assert bool(secret_cut("sk-old\nsk-new\n", now, in_place=True)) == cut


def read(**config):
    return settings_from(config if "models" in config else {"backend": "a"} | config, {})


def test_what_needs_a_restart_keeps_its_value():
    settings, waiting = without_restart(read(port=1, tls_cert="c", retries=0), read())
    assert waiting == ["port", "tls_cert"]
    assert (settings.port, settings.tls_cert, settings.retries) == (8000, None, 0)
    assert without_restart(read(tls_cert="new"), read(tls_cert="old"))[0].tls_cert == "new"
    with pytest.raises(SetupError, match="local on or off needs a restart"):
        without_restart(settings_from({"local": True}, {}), read())


def test_a_pipe_is_read_only_once():
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        pipe.write("backend: a")
    with open(reading):
        first = Files()
        settings = load_settings({}, f"/dev/fd/{reading}", {}, first)
        assert load_settings({}, f"/dev/fd/{reading}", {}, Files(first)) == settings


def test_every_secret_of_a_key_is_that_key(tmp_path):
    (tmp_path / "key").write_bytes("\ufeff# since May\r\n e \r\n\r\nf".encode())
    hashes = [sha256(secret).hexdigest() for secret in (b"c", b"d")]
    keys = [
        {"name": "listed", "key": ["a", "b"]},
        {"name": "hashed", "key": None, "key_sha256": hashes},
        {"name": "filed", "key_file": str(tmp_path / "key")},
    ]
    keyring = Keyring(read(keys=keys))
    names = [keyring.identify({b"x-api-key": bytes([secret])}).name for secret in b"abcdef"]
    assert names == ["listed", "listed", "hashed", "hashed", "filed", "filed"]


@pytest.mark.parametrize(
    ("content", "message"),
    [("\n# none\n", "holds no key"), ("hunter2ß", "printable ASCII"), ("x\ns", "the same secret")],
)
def test_a_wrong_key_file_is_named(tmp_path, content, message):
    (tmp_path / "key").write_text(content)
    with pytest.raises(SetupError, match=message) as caught:
        read(api_key="s", keys=[{"name": "k", "key_file": str(tmp_path / "key")}])
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("secrets", [{"key": []}, {"key": "a", "key_file": "b"}])
def test_a_key_has_one_kind_of_secret(secrets):
    with pytest.raises(SetupError, match="give either key"):
        read(keys=[{"name": "k", **secrets}])


def test_enumerated_values_in_any_letter_case():
    model = {"backend": "a", "cache": "Off", "on_empty": "ALLOW", "family": "Hermes"}
    settings = read(log_format="JSON", on_unknown_tool="Pass", dialect="vLLM", models=[model])
    (served,) = settings.served_models()
    assert (settings.log_format, served.cache, served.on_empty) == ("json", "off", "allow")
    assert (served.on_unknown_tool, served.dialect, served.family) == ("pass", "vllm", "hermes")


def test_a_reading_remembers_a_file_that_it_could_not_read(tmp_path):
    files = Files()
    with pytest.raises(SetupError, match="cannot read"):
        load_settings({}, str(tmp_path / "absent"), {}, files)
    assert list(files.stamps) == [Path(tmp_path / "absent")]
