"""What may follow `--local`: files, folders and Hub repositories, and the errors for the rest."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import gguf
import httpx
import numpy as np
import pytest

from gateway.core.errors import SetupError
from gateway.local import run_engine
from gateway.local.choice import choose

QUANTISED = ["m-F16.gguf", "m-Q2_K.gguf", "m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-Q4_K_M.gguf"]
SPLIT = ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"]

# huggingface_hub reads its variables on import, so each look-up gets a process of its own.
FIND = """
import json, sys
from gateway.core.errors import SetupError
from gateway.local.weights import find_model
try:
    model = find_model(sys.argv[1])
    print(json.dumps({"name": model.name, "gguf": model.gguf, "tokenizer": model.tokenizer},
                     default=str))
except SetupError as error:
    print(json.dumps({"error": str(error)}))
"""


class HubHandler(BaseHTTPRequestHandler):
    """The Hub's routes for a repository's listing and its files."""

    def do_GET(self):
        steps = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")[1:]
        name, route = "/".join(steps[:2]), steps[2:3]
        files = self.server.repositories.get(name)
        if files is None:
            return self.reply(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        if route == ["resolve"]:
            return self.send_file(name, "/".join(steps[4:]), commit)
        if route:
            return self.reply(404, b"", {})
        listed = self.server.listed_commit or commit
        body = {"id": name, "sha": listed, "siblings": [{"rfilename": f} for f in files]}
        return self.reply(200, json.dumps(body).encode(), {})

    do_HEAD = do_GET

    def send_file(self, name, path, commit):
        if name == "acme/gated":
            return self.reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
        data = self.server.repositories[name][path]
        if self.command == "GET":
            self.server.downloads.append(path)
        return self.reply(200, data, {"X-Repo-Commit": commit, "ETag": f'"{etag(path, data)}"'})

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def etag(path, data):
    return hashlib.sha1(path.encode() + data).hexdigest()


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.repositories = {"acme/m-GGUF": dict.fromkeys(QUANTISED + SPLIT, b"GGUF")}
        server.downloads, server.listed_commit = [], None
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def find(hub, tmp_path):
    def find(source, **extra):
        env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        env |= {
            "HF_HOME": str(tmp_path / "home"),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "NO_PROXY": "127.0.0.1",
        }
        command = [sys.executable, "-c", FIND, str(source)]
        done = subprocess.run(command, env=env | extra, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        found = json.loads(done.stdout)
        assert "\n" not in found.get("error", "")
        return found | {"said": done.stderr}

    return find


@pytest.fixture
def tiny(tokenizer_path, tmp_path):
    """A one-layer Llama with random weights in two shards, and the real model's tokenizer."""
    folder = tmp_path / "tiny"
    folder.mkdir()
    for file in tokenizer_path.glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    edit(folder / "config.json", **sizes, num_attention_heads=2, num_key_value_heads=1)
    layer = {
        "input_layernorm": (32,),
        "post_attention_layernorm": (32,),
        "self_attn.q_proj": (32, 32),
        "self_attn.k_proj": (16, 32),
        "self_attn.v_proj": (16, 32),
        "self_attn.o_proj": (32, 32),
        "mlp.gate_proj": (64, 32),
        "mlp.up_proj": (64, 32),
        "mlp.down_proj": (32, 64),
    }
    outer = {"model.embed_tokens": (49152, 32), "model.norm": (32,), "lm_head": (49152, 32)}
    write_weights(folder / "model-00001-of-00002.safetensors", outer, "F16")
    inner = {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    write_weights(folder / "model-00002-of-00002.safetensors", inner, "F32")
    return folder


def edit(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | fields))


def write_weights(file, shapes, dtype):
    random = np.random.default_rng(0)
    header, data = {}, b""
    for name, shape in shapes.items():
        raw = random.normal(0, 0.1, shape).astype({"F16": "<f2", "F32": "<f4"}[dtype]).tobytes()
        offsets = [len(data), len(data) + len(raw)]
        header[f"{name}.weight"] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += raw
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("files", "wanted", "chosen"),
    [
        (QUANTISED + SPLIT, None, "m-Q4_K_M.gguf"),
        (QUANTISED, "q8_0", "m-Q8_0.gguf"),
        (QUANTISED, "m-Q2_K.gguf", "m-Q2_K.gguf"),
        (SPLIT, None, SPLIT[0]),
        (SPLIT, SPLIT[1], SPLIT[0]),
        (["m.bf16.gguf", "m.f16.gguf"], "F16", "m.f16.gguf"),
        (["m-Q6_K_L.gguf", "m-Q6_K.gguf"], "Q6_K", "m-Q6_K.gguf"),
        (["README.md", "imatrix.gguf", "mmproj-F16.gguf", "model.gguf"], None, "model.gguf"),
    ],
)
def test_choice_of_file(files, wanted, chosen):
    assert choose("acme/m", files, wanted) == chosen


@pytest.mark.parametrize(
    ("files", "wanted", "message"),
    [
        (QUANTISED, "Q5_K_M", r"has no 'Q5_K_M'.*m-F16.gguf, m-Q2_K.gguf"),
        (["a-Q8_0.gguf", "b-Q8_0.gguf"], None, r"several models.*a-Q8_0.gguf, b-Q8_0.gguf"),
        (["model.safetensors"], "Q8_0", "has no GGUF model"),
    ],
)
def test_no_clear_choice_is_an_error(files, wanted, message):
    with pytest.raises(SetupError, match=message):
        choose("acme/m", files, wanted)


@pytest.mark.parametrize(
    ("suffix", "files"),
    [("", ["m-Q4_K_M.gguf"]), (":Q6_K", SPLIT), ("/m-Q8_0.gguf", ["m-Q8_0.gguf"])],
)
def test_only_the_chosen_model_is_downloaded(find, hub, suffix, files):
    found = find(f"acme/m-GGUF{suffix}")
    assert sorted(hub.downloads) == files
    assert found["gguf"].endswith(files[0])
    assert (found["name"], found["tokenizer"]) == ("acme/m-GGUF", None)
    assert f"Downloading {files[0]}" in found["said"]


@pytest.mark.parametrize(
    ("suffix", "file"),
    [("/", "m-Q4_K_M.gguf"), ("/resolve/main/m-Q8_0.gguf?download=true", "m-Q8_0.gguf")],
)
def test_a_pasted_url_names_its_model(find, hub, suffix, file):
    assert find(f"https://huggingface.co/acme/m-GGUF{suffix}")["gguf"].endswith(file)


def test_a_repository_is_converted_once_and_then_works_offline(find, hub, tiny):
    hub.repositories["acme/tiny"] = contents(tiny)
    first = find("acme/tiny")
    assert "Converting" in first["said"]
    assert (Path(first["tokenizer"]) / "generation_config.json").is_file()
    quiet = first | {"said": ""}
    assert find("acme/tiny") == quiet
    assert find("acme/tiny", HF_HUB_OFFLINE="1") == quiet
    hub.shutdown()
    hub.server_close()
    assert find("acme/tiny") == quiet
    assert "Check the network" in find("acme/m-GGUF")["error"]


def test_a_mirror_may_list_another_commit_than_its_files_have(find, hub, tiny):
    hub.repositories["acme/tiny"], hub.listed_commit = contents(tiny), "0" * 40
    first = find("acme/tiny")
    downloads = [*hub.downloads]
    for again in (find("acme/tiny"), find("acme/tiny", HF_HUB_OFFLINE="1")):
        assert again["gguf"] == first["gguf"]
        assert "Converting" not in again["said"]
    assert hub.downloads == downloads


def test_a_new_revision_is_converted_again(find, hub, tiny):
    hub.repositories["acme/tiny"] = contents(tiny)
    old = find("acme/tiny")
    edit(tiny / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 500})
    hub.repositories["acme/tiny"] = contents(tiny)
    new = find("acme/tiny")
    assert new["gguf"] != old["gguf"]
    assert gguf.GGUFReader(new["gguf"]).fields["llama.rope.freq_base"].contents() == 500


def test_starts_at_the_same_time_share_one_conversion_that_runs(find, tiny):
    with ThreadPoolExecutor() as pool:
        starts = list(pool.map(find, [tiny] * 3))
    assert sum("Converting" in start["said"] for start in starts) == 1
    (converted,) = {start["gguf"] for start in starts}
    with run_engine(converted, 256) as engine:
        reply = httpx.post(
            f"{engine.url}/completion",
            json={"prompt": "Hi", "n_predict": 3, "ignore_eos": True},
            headers={"authorization": f"Bearer {engine.token}"},
            timeout=60,
        )
    assert (engine.name, reply.json()["tokens_predicted"]) == ("tiny", 3)


@pytest.mark.parametrize(
    ("file", "fields", "reason"),
    [
        ("config.json", {"model_type": "gpt2"}, "its architecture is 'gpt2'"),
        ("config.json", {"rope_scaling": {"rope_type": "llama3"}}, "RoPE scaling"),
        ("config.json", {"attention_bias": True}, "attention_bias"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Metaspace"}}, "its tokenizer"),
    ],
)
def test_other_models_are_refused_before_their_weights_come(find, hub, tiny, file, fields, reason):
    edit(tiny / file, **fields)
    hub.repositories["acme/tiny"] = contents(tiny)
    error = find("acme/tiny")["error"]
    assert reason in error and "Name a GGUF" in error
    assert not [path for path in hub.downloads if path.endswith(".safetensors")]


@pytest.mark.parametrize("size", [None, 20, 5000])
def test_damaged_weights_leave_no_file_behind(find, tiny, tmp_path, size):
    shard = tiny / "model-00002-of-00002.safetensors"
    if size is None:
        shard.unlink()
    else:
        os.truncate(shard, size)
    assert "incomplete" in find(tiny)["error"]
    assert [file.name for file in (tmp_path / "home").rglob("*") if file.is_file()] == ["lock"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("acme/typo", "Check the spelling"),
        ("not a name\n", "Check the spelling"),
        ("acme/gated", "Accept its terms"),
        ("acme/pickles", "Name a GGUF"),
        ("model.gguf", "does not exist"),
        ("models/model.gguf", "does not exist"),
        ("./model", "does not exist"),
    ],
)
def test_a_wrong_name_says_what_to_do(find, hub, source, message):
    hub.repositories["acme/gated"] = {"m.gguf": b"GGUF"}
    hub.repositories["acme/pickles"] = {"model.pt": b""}
    assert message in find(source)["error"]


def test_a_folder_gives_its_gguf_and_tokenizer(find, tiny):
    (tiny / "m-Q8_0.gguf").write_bytes(b"GGUF")
    found = find(tiny)
    assert (found["name"], found["tokenizer"]) == ("m-Q8_0", str(tiny))
    assert find(tiny / "m-Q8_0.gguf")["tokenizer"] is None


def test_a_missing_part_is_named(find, tmp_path):
    first = tmp_path / "m-00001-of-00002.gguf"
    first.write_bytes(b"GGUF")
    assert "m-00002-of-00002.gguf' is missing" in find(first)["error"]
