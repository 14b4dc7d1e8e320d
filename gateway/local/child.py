"""The engine's own process, so that a crash in native code does not end the gateway.

Its settings come as one line of JSON on standard input, which keeps the key out of the process
list. It ends when that pipe closes, so it cannot outlive even a killed gateway.
"""

import json
import os
import sys
import threading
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


def _serve(gguf: str, name: str, token: str, context_length: int, port: int) -> Any:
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
    return xllamacpp.Server(params)


def _end_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    watcher = threading.Thread(target=_end_with_parent, daemon=True)
    watcher.start()
    try:
        server = _serve(**settings)
    except (ImportError, RuntimeError) as error:
        sys.exit(str(error))
    print(f"\n{READY}{server.listening_address}", flush=True)
    watcher.join()


if __name__ == "__main__":
    main()
