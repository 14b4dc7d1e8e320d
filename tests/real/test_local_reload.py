"""A reload with `--local`."""

from tests.fleet.editing import ADMIN, run_edited


def test_the_local_engine_stays(real_model, tmp_path):
    path, first = tmp_path / "gateway.yaml", {"keys": [ADMIN]}
    with run_edited(path, "--local", settings=first) as edited:
        wanted = {
            "keys": [ADMIN, {"name": "team", "key": "new-secret"}],
            "defaults": {"max_tokens": 2},
            "context_length": 99,
        }
        assert edited.change(wanted)["needs_restart"] == ["context_length"]
        assert edited.chat("any", "new-secret").json()["usage"]["completion_tokens"] == 2
