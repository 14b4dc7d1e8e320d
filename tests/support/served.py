"""A gateway in front of scripted backends, and short ways to ask it things."""

import json
from contextlib import ExitStack, contextmanager

from tests.support.answers import Answer, strict_json
from tests.support.gateway import run_gateway

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
OFFLINE = {"HF_HUB_OFFLINE": "1"}
NO_CACHE = {"cache-control": "no-store"}
# One call per request, nothing remembered, and quick recovery after a fault.
PLAIN = {"cache": "off", "retries": 0, "failover": False, "health_interval": 0.25}


def user(text):
    return {"role": "user", "content": text}


class Served:
    """One model of a running gateway, with the backend behind it."""

    def __init__(self, gateway, backend, name=None, headers=None):
        self.gateway = gateway
        self.backend = backend
        self.name = name
        self.headers = headers or {}

    def chat(self, text="Hi", *, headers=None, **fields):
        return self.post(CHAT, self.body({"messages": [user(text)]} | fields), headers)

    def complete(self, prompt="Hi", *, headers=None, **fields):
        return self.post(COMPLETIONS, self.body({"prompt": prompt} | fields), headers)

    def body(self, fields):
        named = {"model": self.name} if self.name else {}
        usage = {"stream_options": {"include_usage": True}} if fields.get("stream") else {}
        return named | usage | fields

    def post(self, path, body, headers=None):
        headers = self.headers | {"content-type": "application/json"} | (headers or {})
        return Answer(self.gateway.http.post(path, content=json.dumps(body), headers=headers), body)

    @contextmanager
    def open_stream(self, text="Hi", *, headers=None, **fields):
        """A streamed chat that is read step by step. Leaving the block hangs up."""
        body = self.body({"messages": [user(text)], "stream": True} | fields)
        headers = self.headers | (headers or {})
        with self.gateway.http.stream("POST", CHAT, json=body, headers=headers) as reply:
            yield OpenStream(reply, body)

    @contextmanager
    def unread_chat(self, text="Hi", **fields):
        """Sends a chat request and reads nothing. Leaving the block hangs up."""
        body = json.dumps(self.body({"messages": [user(text)]} | fields)).encode()
        with self.gateway.connect() as connection:
            headers = self.headers | {"host": "test", "content-length": len(body)}
            lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            head = f"POST {CHAT} HTTP/1.1\r\n{lines}\r\n"
            connection.sendall(head.encode() + body)
            yield connection

    def fresh(self):
        """Waits until the model answers, whatever the last test did, then forgets all calls."""

        def answers():
            return self.complete(max_tokens=1, headers=NO_CACHE).status == 200

        self.backend.start()
        self.backend.reset()
        self.gateway.wait_for(answers, f"an answer from {self.name or 'the model'}")
        self.backend.reset()
        return self


class OpenStream:
    def __init__(self, reply, request):
        self.reply = reply
        self.text = ""
        self.logprobs = []
        self._request = request
        self._lines = reply.iter_lines()
        self._seen = []

    def read_line(self):
        line = next(self._lines)
        self._seen.append(line)
        if line.startswith("data: {"):
            for choice in strict_json(line.removeprefix("data: ")).get("choices", []):
                self.text += choice["delta"].get("content") or ""
                self.logprobs += (choice.get("logprobs") or {}).get("content") or []
        return line

    def read_text(self, expected):
        """Reads until as much text as `expected` has come, and checks that it is just that."""
        assert self.reply.status_code == 200, self.reply.read()
        while len(self.text) < len(expected):
            self.read_line()
        assert self.text == expected

    def finish(self):
        lines = [*self._seen, *self._lines] if self.reply.status_code == 200 else None
        return Answer(self.reply, self._request, lines)


@contextmanager
def serve(backend, *args, headers=None, env=None, **settings):
    """Starts `backend`, and a gateway that is told nothing of it but its URL."""
    options = {"settings": settings, "env": OFFLINE | (env or {})}
    with backend, run_gateway("--backend", backend.url, *args, **options) as gateway:
        yield Served(gateway, backend, headers=headers).fresh()


class Fleet:
    def __init__(self, gateway, backends, headers):
        self.gateway = gateway
        self._headers = headers
        self._backends = backends

    def __getitem__(self, name):
        return Served(self.gateway, self._backends[name], name, self._headers).fresh()


@contextmanager
def serve_many(models, headers=None, **settings):
    """One gateway for many models, since start-up costs more than most tests.

    `models` maps each name to a backend, or to a backend and that model's settings.
    """
    pairs = {name: one if isinstance(one, tuple) else (one, {}) for name, one in models.items()}
    listed = [{"name": name, "backends": [one.url], **own} for name, (one, own) in pairs.items()]
    with ExitStack() as stack:
        backends = {name: stack.enter_context(one) for name, (one, _) in pairs.items()}
        options = {"settings": settings | {"models": listed}, "env": OFFLINE}
        yield Fleet(stack.enter_context(run_gateway(**options)), backends, headers)
