"""A running gateway whose settings file a test edits."""

import signal
from contextlib import contextmanager

import yaml

from tests.support.gateway import run_gateway
from tests.support.served import CHAT, OFFLINE, user

ADMIN = {"name": "admin", "key": "admin-secret", "admin": True}


def bearer(secret):
    """On a connection of its own, so that every worker is met in time."""
    return {"authorization": f"Bearer {secret}", "connection": "close"}


def as_text(settings):
    return settings if isinstance(settings, str) else yaml.safe_dump(settings, sort_keys=False)


def move_in(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


class Edited:
    def __init__(self, gateway, path):
        self.gateway, self.path = gateway, path

    def chat(self, model, key=ADMIN["key"], text="Hi"):
        body = {"model": model, "messages": [user(text)]}
        return self.gateway.http.post(CHAT, json=body, headers=bearer(key))

    def statuses(self, model, key=ADMIN["key"]):
        """Enough requests to meet both of two workers, but for one time in 2,000."""
        return {self.chat(model, key).status_code for _ in range(12)}

    def status(self):
        return self.gateway.http.get("/status", headers=bearer(ADMIN["key"])).json()

    def logged(self, result):
        words = "Reloaded the settings" if result == "applied" else "were not reloaded"
        return self.gateway.stderr.count(words)

    @contextmanager
    def expecting(self, result):
        """The block must lead to a reload with this result."""
        before = self.logged(result)
        yield
        self.gateway.wait_for(lambda: self.logged(result) > before, f"a reload that is {result}")

    def change(self, settings, result="applied"):
        """The quick way: a swap and a signal. Gives the last reload, as /status has it."""
        with self.expecting(result):
            move_in(self.path, as_text(settings))
            self.gateway.process.send_signal(signal.SIGHUP)
        return self.status()["last_reload"]


@contextmanager
def run_edited(path, *args, settings=None, env=None, ready=True):
    if settings:
        path.write_text(as_text(settings))
    with run_gateway("--config", path, *args, env=OFFLINE | (env or {}), ready=ready) as gateway:
        yield Edited(gateway, path)
        assert "Traceback" not in gateway.stderr and "-secret" not in gateway.output
