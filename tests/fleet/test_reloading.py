"""SIGHUP and changed files, on a real server."""

import signal
import sys

import pytest

from tests.fleet.editing import ADMIN, as_text, bearer, move_in, run_edited
from tests.fleet.replicas import frozen
from tests.fleet.test_processes import clients_of, workers_of
from tests.support.backends.script import Gate
from tests.support.backends.tgi import Tgi
from tests.support.served import Served


@pytest.fixture(scope="module")
def backend():
    with Tgi() as backend:
        yield backend


def settings(backend, *keys, models="ab", **more):
    listed = [{"name": name, "backends": [backend.url]} for name in models]
    return {"cache": "off", "models": listed, "keys": [ADMIN, *keys]} | more


def team(*secrets, **more):
    return {"name": "team", "key": [f"{one}-secret" for one in secrets], **more}


@pytest.fixture(scope="module")
def started(backend, tmp_path_factory):
    path = tmp_path_factory.mktemp("reload") / "gateway.yaml"
    flags, env = ("--workers", 2, "--max-stops", 1), {"GATEWAY_MAX_N": 2}
    with run_edited(path, *flags, settings=settings(backend), env=env) as edited:
        edited.gateway.wait_for(lambda: edited.status()["workers"]["answering"] == 2, "workers")
        yield edited


@pytest.fixture
def edited(started, backend):
    backend.reset()
    started.change(settings(backend, team("old")))
    return started


def test_every_worker_follows_and_a_stream_ends_as_it_began(edited, backend):
    served = Served(edited.gateway, backend, "b", bearer("old-secret"))
    backend.play_each(["Hello", gate := Gate(), " world"], ["Hi"])
    applied = edited.gateway.metric("gateway_reloads_total", result="applied")
    with served.open_stream() as stream:
        for worker in workers_of(edited.gateway):  # as `pkill -HUP` would
            worker.send_signal(signal.SIGHUP)
        edited.change(settings(backend, team("new"), models="ac"))
        assert edited.statuses("a", "old-secret") == {401}
        assert (edited.statuses("b", "new-secret"), edited.statuses("c")) == ({404}, {200})
        gate.open()
        assert stream.finish().outcome == ("Hello world", "stop")
    assert edited.gateway.metric("gateway_reloads_total", result="applied") == applied + 1
    assert "A worker ended" not in edited.gateway.stderr


def test_flags_and_variables_still_win_and_what_needs_a_restart_is_named(edited, backend):
    wanted = settings(backend, models="ac", max_stops=9, max_n=9, workers=5, redis="elsewhere")
    assert edited.change(wanted)["needs_restart"] == ["redis"]
    assert "These changes need a restart: redis\n" in edited.gateway.stderr
    served = Served(edited.gateway, backend, "c", bearer(ADMIN["key"]))
    answers = [served.chat(), served.chat(n=3), served.chat(stop=["x", "y"])]
    assert [answer.status for answer in answers] == [200, 400, 400]
    assert edited.change(settings(backend))["needs_restart"] == []


def test_wrong_files_are_logged_and_counted_and_change_nothing(edited, backend, tmp_path):
    right = settings(backend, team("new"))
    wrong = {
        "no model to serve": "",
        "line 2": "models:\n- {name: a, backends: [",
        "did you mean cache_ttl?": right | {"cach_ttl": 1},
        "tokenizer: ": right | {"tokenizer": str(tmp_path)},
        "removing the last key needs a restart": right | {"keys": []},
        "key_file of 'k': cannot read": settings(backend, {"name": "k", "key_file": "absent"}),
    }
    rejected = edited.gateway.metric("gateway_reloads_total", result="rejected")
    for message, content in wrong.items():
        assert message in edited.change(content, "rejected")["error"]
        assert message in edited.gateway.stderr
        assert edited.chat("b", "old-secret").status_code == 200
    assert edited.statuses("b", "new-secret") == {401}
    assert edited.gateway.metric("gateway_reloads_total", result="rejected") == rejected + 6
    assert edited.gateway.metric("gateway_last_reload_successful") == 0
    edited.change(right)
    assert edited.gateway.metric("gateway_last_reload_successful") == 1


def test_a_file_that_is_cut_at_a_lines_end_is_rejected_even_with_a_signal(edited, backend):
    edited.change(whole := as_text(settings(backend, team("narrow", models=["a"]), max_queue=9)))
    with edited.expecting("rejected"):
        edited.path.write_text(whole[: whole.index("  models:")])
        edited.gateway.process.send_signal(signal.SIGHUP)
    assert "seems cut short" in edited.status()["last_reload"]["error"]
    assert edited.statuses("b", "narrow-secret") == {403}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows who has a file open")
def test_a_writer_that_stalls_is_waited_for(edited, backend):
    text = as_text(settings(backend, team("old", "new"), models="ac"))
    middle = text.index("- name: team")
    with edited.expecting("applied"), edited.path.open("w") as file:
        with edited.expecting("rejected"):
            file.write(text[:middle])
            file.flush()
        assert "still open for writing" in edited.status()["last_reload"]["error"]
        assert edited.statuses("b", "old-secret") == {200}
        file.write(text[middle:])
    assert edited.statuses("c", "new-secret") == {200}


def test_traffic_moves_only_once_its_backend_answers_but_keys_do_not_wait(edited, backend):
    with Tgi() as late:
        late.stop()
        wanted = settings(backend, team("new"))
        wanted["models"][1]["backends"] = [late.url]
        error = edited.change(wanted, "rejected")["error"]
        assert f"requests for 'b' would fail: {late.url}" in error
        assert edited.statuses("b", "old-secret") == {401}
        assert edited.statuses("b", "new-secret") == {200}
        with edited.expecting("applied"):
            late.start()
        assert (edited.statuses("b"), len(late.calls)) == ({200}, 12)


def test_a_new_worker_gets_the_settings_in_force_and_not_the_broken_file(edited, backend):
    edited.change(settings(backend, team("new"), models="ac"))
    edited.change("models: [", "rejected")
    old = workers_of(edited.gateway)
    old[0].kill()

    def new_worker_is_asked():
        with edited.gateway.connect() as connection:
            connection.sendall(b"GET /v1/models/c HTTP/1.1\r\nx-api-key: new-secret\r\n\r\n")
            assert connection.recv(12) == b"HTTP/1.1 200"
            new = [one for one in workers_of(edited.gateway) if one not in old]
            return any(clients_of(one, edited.gateway) for one in new)

    edited.gateway.wait_for(lambda: "A worker ended" in edited.gateway.stderr, "its end")
    edited.gateway.wait_for(new_worker_is_asked, "a new worker")
    assert edited.gateway.metric("gateway_last_reload_successful") == 0


def mount(folder, generation, **files):
    """As the kubelet does: each file is a link through `..data`, which is swapped."""
    (folder / generation).mkdir()
    for name, text in files.items():
        (folder / generation / name).write_text(text)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..data_tmp").symlink_to(generation)
    (folder / "..data_tmp").replace(folder / "..data")


def test_a_config_map_and_a_secret_need_no_signal(backend, tmp_path):
    config_map, secret = tmp_path / "config", tmp_path / "secret"
    config_map.mkdir()
    secret.mkdir()
    key = {"name": "team", "key_file": str(secret / "team")}
    mount(secret, "1", team="old-secret\n")
    mount(config_map, "1", settings=as_text(settings(backend, key)))
    with run_edited(config_map / "settings") as edited:
        with edited.expecting("applied"):
            mount(secret, "2", team="new-secret")
        assert [edited.chat("a", f"{one}-secret").status_code for one in ("old", "new")] == [
            401,
            200,
        ]
        with edited.expecting("applied"):
            mount(config_map, "2", settings=as_text(settings(backend, key, models="ac")))
        assert edited.chat("c", "new-secret").status_code == 200


def test_a_revocation_waits_neither_for_a_hung_backend_nor_for_a_frozen_worker(edited, backend):
    with Tgi() as hung, frozen(hung):
        waiting = settings(backend, team("old", "new"), health_timeout=600)
        waiting["models"].append({"name": "c", "backends": [hung.url]})
        move_in(edited.path, as_text(waiting))
        edited.gateway.wait_for(lambda: edited.statuses("a", "new-secret") == {200}, "the new key")
        worker = workers_of(edited.gateway)[0]
        worker.suspend()
        try:
            before = edited.logged("applied")
            move_in(edited.path, as_text(settings(backend, team("new"))))
            edited.gateway.wait_for(lambda: edited.logged("applied") >= before + 2, "both reloads")
        finally:
            worker.resume()
        edited.gateway.wait_for(lambda: edited.statuses("a", "old-secret") == {401}, "its end")
