"""aider, the Vercel SDK and Open WebUI, each set up with its block from docs/clients.md."""

import pytest

from tests.clients.agents import block
from tests.clients.model import TEMPLATES, real_model
from tests.clients.sandbox import Sandbox, installed
from tests.support.agents import pieces
from tests.support.backends.tgi import Tgi
from tests.support.served import serve

WRITE = TEMPLATES["qwen3"]
# What Open WebUI's own page does, through the same routes of its server.
ASK_WEBUI = """
import json, time, urllib.request
def ask(path, body=None, token=""):
    headers = {"content-type": "application/json", "authorization": f"Bearer {token}"}
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:8080/api{path}", data, headers)
    return urllib.request.urlopen(request).read().decode()
while True:
    try:
        token = json.loads(ask("/v1/auths/signin", {"email": "", "password": ""}))["token"]
        break
    except OSError:
        time.sleep(1)
print("models:", [one["id"] for one in json.loads(ask("/models", token=token))["data"]])
chat = {"model": "coder", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
print(ask("/chat/completions", chat, token))
"""


@pytest.fixture(scope="module")
def running():
    backend = Tgi(model=real_model("qwen3"), context=32_768)
    with serve(backend, "--name", "coder", cache="deterministic") as served:
        yield served


@pytest.fixture
def backend(running):
    return running.fresh().backend


@pytest.fixture
def sandbox(running, tmp_path):
    return Sandbox(tmp_path, running.gateway)


def test_aider_edits_a_file(sandbox, backend):
    sandbox.link("aider", installed("aider/bin/aider"))
    sandbox.write("project/a.py", 'print("hello")\n')
    backend.play(*pieces(WRITE("", "Easy.", 'a.py\n```\nprint("goodbye")\n```\n'), 9))
    quiet = ["--no-analytics", "--no-check-update", "--no-show-release-notes"]
    arguments = [*quiet, "--no-git", "--yes-always", "--no-show-model-warnings", "a.py"]
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    sandbox.run(block("aider"), [*arguments, "--message", "Say goodbye."], offline)
    assert 'print("hello")' in backend.call.prompt
    assert (sandbox.project / "a.py").read_text() == 'print("goodbye")\n'


def test_the_vercel_sdk_goes_on_from_a_call_and_from_an_answer(sandbox, backend):
    (sandbox.project / "node_modules").symlink_to(installed("node_modules/ai").parent)
    sandbox.write("project/chat.mjs", block("Vercel AI SDK"))
    call = WRITE("", "I must look.", call=("weather", {"city": "Oslo"}))
    said = call.replace("<tool_call>", "Let me look.<tool_call>")
    backend.play_each([said], [WRITE("", "So.", "It rains.")], [WRITE("", "So.", "Take a coat.")])
    assert sandbox.run("node chat.mjs").splitlines() == ["It rains.", "Take a coat."]
    _, second, third = [one.prompt for one in backend.calls]
    assert "I must look." in second and "rain in Oslo" in second
    assert "Let me look." in third and "It rains." in third


def test_open_webui_lists_the_model_and_chats(sandbox, backend):
    sandbox.link("open-webui", installed("webui/bin/open-webui"))
    sandbox.link("python", installed("webui/bin/python"))
    sandbox.write("ask.py", ASK_WEBUI)
    backend.play(WRITE("", "Easy.", "Good day"))
    env = {"OFFLINE_MODE": "true", "ENABLE_VERSION_UPDATE_CHECK": "false", "WEBUI_AUTH": "false"}
    env |= {"ANONYMIZED_TELEMETRY": "false", "RAG_EMBEDDING_ENGINE": "openai"}
    env |= {"DATA_DIR": "/tmp", "STATIC_DIR": "/tmp/static"}
    output = sandbox.run(f"{block('Open WebUI').rstrip()} & python ../ask.py", env=env)
    assert "models: ['coder'" in output and '"Good day"' in output
