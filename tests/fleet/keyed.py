"""Callers with keys of their own, on one gateway."""

import json

from tests.support.served import Served


def keys(**limits):
    return [{"name": name, "key": f"secret-{name}", **own} for name, own in limits.items()]


def caller(served, name):
    headers = {"authorization": f"Bearer secret-{name}"}
    return Served(served.gateway, served.backend, served.name, headers)


def head(path, length, name, extra=""):
    key = f"authorization: Bearer secret-{name}\r\n"
    return f"POST {path} HTTP/1.1\r\n{key}{extra}content-length: {length}\r\n\r\n".encode()


def message(path, body, name):
    data = json.dumps(body).encode()
    return head(path, len(data), name) + data


def wait_for_rest(gateway):
    gauges = ("requests_in_flight", "calls_waiting", "places_in_use", "memory_held_bytes")

    def at_rest():
        names = [f"gateway_{gauge}" for gauge in gauges]
        values = [sample.value for sample in gateway.samples() if sample.name in names]
        return len(values) >= 2 and not any(values)

    gateway.wait_for(at_rest, "rest")
