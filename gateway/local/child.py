"""The engine's own process, so that a crash in native code does not end the gateway.

Its settings come as one line of JSON on standard input, which keeps the key out of the process
list. It ends when that pipe closes, so it cannot outlive even a killed gateway.
"""

import json
import os
import socket
import sys
import threading
from pathlib import Path
from typing import Any

READY = "engine ready at "
SLOTS = 4
_MAX_THREADS = 8
_PROMPT_CACHE_MIB = 256
_ERRORS_ONLY = 1


def _threads() -> int:
    # llama.cpp's threads spin while they wait for each other. One that shares a physical core
    # with another of them, or with the gateway, slows them all. So it gets half of the cores.
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, min(cores // 2, _MAX_THREADS))


def _load(
    gguf: str, name: str, token: str, context_length: int, port: int, pooling: str | None = None
) -> Any:
    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path = gguf
    params.model_alias = {name}
    params.hostnames = ["127.0.0.1"]
    params.port = port
    params.api_keys = [token]
    params.cors_origins = "localhost"
    params.ui = False
    params.endpoint_slots = False
    params.offline = True
    params.verbosity = _ERRORS_ONLY
    params.ctx_shift = False
    params.n_parallel = SLOTS
    # Each slot gets a share of its own, so that one request cannot use up another's context.
    params.kv_unified = False
    params.n_ctx = context_length * SLOTS
    params.cache_ram_mib = _PROMPT_CACHE_MIB
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = _threads()
    if pooling:
        params.embedding = True
        params.pooling_type = xllamacpp.llama_pooling_type[f"LLAMA_POOLING_TYPE_{pooling.upper()}"]
        params.n_batch = params.n_ubatch = context_length  # an input must fit one batch
    return xllamacpp.Server(params)


def _announce(url: str) -> None:
    print(f"\n{READY}{url}", flush=True)


def _serve_with_front(settings: dict[str, Any], folder: str, described: dict[str, Any]) -> None:
    # This file is run by its path, so the gateway that started it may not be installed.
    if (root := str(Path(__file__).parents[2])) not in sys.path:
        sys.path.insert(0, root)
    from gateway.local.encoder import Encoder
    from gateway.local.front import Front, serve

    port, settings["port"] = settings["port"], 0  # the front has the engine's address
    encoder, server = Encoder(**described), _load(**settings)
    front = Front(server, encoder, Path(settings["gguf"]), Path(folder), settings["name"])
    with socket.create_server(("127.0.0.1", port)) as listener:
        _announce(f"http://127.0.0.1:{listener.getsockname()[1]}")
        serve(front, listener, settings["token"], encoder.reranks)


def _end_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    watcher = threading.Thread(target=_end_with_parent, daemon=True)
    watcher.start()
    try:
        if front := settings.pop("front", None):
            return _serve_with_front(settings, **front)
        server = _load(**settings)
    except (ImportError, RuntimeError) as error:
        sys.exit(str(error))
    _announce(server.listening_address)
    return watcher.join()


if __name__ == "__main__":
    main()
