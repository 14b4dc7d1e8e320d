"""`gateway doctor`, whose verdicts must follow the answers and not the engine's name."""

import re
import shlex
import socket
from itertools import takewhile

import pytest

from gateway.diagnosis.bare import ENGINES as BARE
from gateway.upstream.dialects import DIALECTS
from tests.support.backends.base import Backend
from tests.support.backends.engines import ENGINES
from tests.support.backends.llamacpp import LlamaCpp
from tests.support.backends.ollama import Ollama
from tests.support.backends.script import NAN, Fault, Token
from tests.support.backends.tgi import Tgi, unflagged
from tests.support.commands import flags_of, run_command
from tests.support.gateway import run_gateway
from tests.support.model import END_OF_TURN, START_OF_TURN

EXPECTED = {
    "ollama": {"raw": True, "shift": False, "think": False, "top_logprobs": 0},
    "sglang": {"return_text_in_logprobs": True},
}


def obedient(call):
    """A model that needs no template, and does as it is asked."""
    if "1, 2," in call.prompt:
        return list(" 5, 6, 7, 8")
    if "Code:" in call.prompt:
        return ["ok", "\n\n", "Code:"]
    return ['{"even":', "true}"] if "JSON" in call.prompt else ["8"] * (8 if tiny(call) else 1)


def tiny(call):
    return 0 < call.sampling["temperature"] < 0.01


def wayward(call):
    """One that rambles without its template, and in spite of any grammar."""
    if "1, 2," in call.prompt:
        return obedient(call)
    if START_OF_TURN not in call.prompt:
        return [" la", " cat"] * 40
    return [Token("!", NAN)] * 8 if tiny(call) else ["Sure"]


def take_bare_requests(backend, model):
    """All engines but TGI remove a stop. Their scripted twins expect only the gateway's calls."""
    understand, removes = backend.understand, backend.dialect != "tgi"

    def leniently(call):
        knobs = call.body.get("options") or call.body.get("sampling_params") or call.body
        bare = removes and "x-request-id" not in call.headers
        call.removed = knobs.pop("stop", []) if bare else []
        if bare:
            call.body |= EXPECTED.get(backend.dialect, {})
            knobs["stop"] = []
        understand(call)

    backend.understand = leniently
    backend.play_by(lambda call: takewhile(lambda step: step not in call.removed, model(call)))


def examine(backend, model, *args, **options):
    with backend:
        take_bare_requests(backend, model)
        return run_command("doctor", backend.url, *args, **options)


def verdicts(done):
    return re.findall(r"Verdict: +(.*)", done.stdout)


def test_every_dialect_has_a_bare_request():
    assert BARE.keys() == DIALECTS.keys()


@pytest.mark.parametrize("engine", ENGINES)
def test_the_verdicts_follow_the_answers(engine):
    (good, settings), (bad, _) = ENGINES[engine](), ENGINES[engine]()
    well, ill = (
        examine(backend, model, *flags_of(settings))
        for backend, model in ((good, obedient), (bad, wayward))
    )
    assert (well.exit_code, ill.exit_code) == (0, 0), well.output + ill.output
    assert f"Dialect:  {good.dialect}\n" in well.stdout
    assert re.search(r"Limits: +\d+ tokens of context.*\nPlaces: .+\nTemplate: from ", well.stdout)
    template, format, endings, harness, _ = verdicts(well)
    assert ("the stop stays" in endings) == engine.startswith("tgi")
    assert (template, format) == ("not seen", "not seen")
    assert "grammar" not in harness
    template, format, _, harness, temperature = verdicts(ill)
    assert template == "seen: it rambles on to the token limit"
    assert format == "seen: it answers 200 with text that does not match"
    assert "the JSON grammar is not enforced" in harness
    assert "logprobs are NaN" in temperature
    assert "Gateway: 422 format_violation" in ill.stdout
    assert "Gateway: 200 ' 5, 6, ' (stop)" in ill.stdout
    assert len(good.calls) <= 16
    assert all(call.max_tokens <= 32 for call in good.calls if not call.refusal)
    refused = [call.body for call in good.calls if call.refusal]
    assert all("None" in str(body) for body in refused), "only a null boolean may be refused"


def test_a_bare_tgi_is_shown_beside_the_gateway():
    def model(call):
        return ["Hi", unflagged(END_OF_TURN), "\n"] if "Say hi" in call.prompt else obedient(call)

    done = examine(Tgi("3.0.1"), model)
    assert "Version:  3.0.1\n" in done.stdout
    for bare, ours in [
        ("200 ' 5, 6, 7' (stop_sequence)", "200 ' 5, 6, ' (stop)"),
        ("200 'Hi<|im_end|>\\n' (eos_token)", "200 'Hi' (stop)"),
        ("200 no model_dtype", "200 model_dtype: unknown"),
        ("200 '' (length, null logprobs)", "200 '8' (stop)"),
    ]:
        assert f"Bare:    {bare}\n     Gateway: {ours}\n" in done.stdout
    assert verdicts(done)[2:] == [
        "seen: the stop stays in the text; the text holds <|im_end|>; "
        "OpenAI's clients do not know the finish reason eos_token or stop_sequence",
        "seen: a harness written for TGI finds no model_dtype; a null boolean is refused",
        "seen: the text is empty; logprobs are NaN",
    ]
    assert "showed 3 of the 5 failures" in done.stdout


def test_the_oldest_tgi_is_examined_too():
    done = examine(Tgi("0.8.2"), wayward)
    assert [verdict[:5] for verdict in verdicts(done)] == ["seen:"] * 5
    assert "model_dtype" not in verdicts(done)[3]


def test_what_was_not_put_to_the_test_is_unclear():
    done = examine(Ollama(), lambda call: ["8"])
    assert verdicts(done)[0] == "unclear: the gateway has no template either"
    assert verdicts(done)[2] == "unclear: the count never came to the stop"
    assert "add --tokenizer" in done.stdout


@pytest.mark.parametrize("by_flag", [True, False])
def test_the_last_line_serves_the_backend_and_holds_no_secret(tmp_path, by_flag):
    with LlamaCpp(token="secret-1") as backend:
        take_bare_requests(backend, obedient)
        folder = tmp_path / "it's a $folder"
        folder.symlink_to(backend.model.folder)
        env = {"GATEWAY_BACKEND_TOKEN": "secret-1"}
        token = ["--backend-token", "secret-1"] * by_flag
        url = f"{backend.url}/completion"
        done = run_command("doctor", url, "--tokenizer", folder, *token, env={} if by_flag else env)
        assert "secret-1" not in done.output
        assert "GATEWAY_BACKEND_TOKEN" in done.stdout
        command = shlex.split(done.stdout.splitlines()[-1])
        assert command == ["gateway", "serve", "--backend", backend.url, "--tokenizer", str(folder)]
        with run_gateway(*command[2:], env=env) as gateway:
            assert gateway.http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 200


def test_the_backend_cannot_write_to_the_terminal():
    attack = "\x1b]0;title\x07\r\x9b\u202e"
    done = examine(Tgi(info={"version": f"3.0.1{attack}"}), lambda call: [attack])
    shown = re.sub(r"\x1b\[[01]m", "", done.output).replace("\n", "")
    assert shown.isprintable()
    assert "\\x1b]0;title" in shown


def test_a_backend_that_fails_its_calls_is_not_passed():
    done = examine(Tgi(), lambda call: [Fault.ERROR])
    assert done.exit_code == 1
    assert "See its log before you serve it" in done.stdout
    assert "not seen" not in verdicts(done)


class NotAnEngine(Backend):
    dialect = "none"
    generation_paths = open_paths = ()

    def routes(self):
        return {}


@pytest.mark.parametrize(
    ("make", "args", "told"),
    [
        (NotAnEngine, [], "does not answer like tgi or "),
        (LlamaCpp, ["--dialect", "tgi"], "does not answer like tgi."),
        (lambda: Tgi(token="secret-1"), [], "Set backend_token"),
        (lambda: Tgi("0.8.2", token="secret-1"), [], "Set backend_token"),
        (lambda: Ollama(names=("a", "b")), [], "Set backend_model to one of: a, b"),
    ],
)
def test_a_server_that_cannot_be_used_is_explained(make, args, told):
    done = examine(make(), obedient, *args)
    assert done.exit_code == 1
    (line,) = done.stderr.splitlines()
    assert told in line


def test_an_unreachable_server_is_explained():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = run_command("doctor", f"127.0.0.1:{closed.getsockname()[1]}")
    assert (done.exit_code, done.stdout) == (1, "")
    assert "cannot be reached" in done.stderr
