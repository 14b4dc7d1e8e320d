"""The routers that are compared."""

import subprocess
import sys
from collections.abc import Awaitable, Callable, Sequence

import orjson

from benchmarks import peers
from benchmarks.client import Failure, fetch
from benchmarks.lab import REPOSITORY, Lab, Process, free_port
from benchmarks.tgi import MODEL

RELEASE = "67454f0"  # it hashes a conversation's opening, and counts calls
OURS, ROUND_ROBIN, LEAST_CONNECTIONS, SMG = "gateway", "nginx-rr", "nginx-least", "smg"

Servers = Sequence[peers.Server]


async def _gateway(lab: Lab, replicas: Servers) -> Process:
    process = lab.gateway(backends=[replica.url for replica in replicas], tokenizer=MODEL)
    return await process.finds(len(replicas))


async def _release(lab: Lab, replicas: Servers) -> Process:
    folder, port = lab.folder / RELEASE, free_port()
    if not folder.exists():
        export = ["git", "archive", f"--prefix={RELEASE}/", RELEASE, "gateway"]
        archive = subprocess.run(export, cwd=REPOSITORY, stdout=subprocess.PIPE)
        if archive.returncode:
            raise Failure(f"{RELEASE} is exported from git, so this needs a clone with its history")
        subprocess.run(["tar", "-x"], cwd=lab.folder, input=archive.stdout, check=True)
    settings = {"backends": [replica.url for replica in replicas], "tokenizer": MODEL, "port": port}
    config = lab.write(f"release-{port}.yaml", orjson.dumps(settings))
    # -P keeps the working folder, and so today's package, off the path.
    command = [sys.executable, "-P", "-m", "gateway", "serve", "--config", config]
    process = lab.start("release", port, command, {"PYTHONPATH": str(folder)})
    return await process.finds(len(replicas))


async def _round_robin(lab: Lab, replicas: Servers) -> Process:
    return await peers.nginx(lab, *replicas).serving("/health")


async def _least_connections(lab: Lab, replicas: Servers) -> Process:
    return await peers.nginx(lab, *replicas, method="least_conn;").serving("/health")


async def _smg(lab: Lab, replicas: Servers) -> Process:
    # As often as the gateway. With its own interval it would not see a replica return in time.
    flags = ["--policy", "cache_aware", "--health-check-interval-secs", 2]
    process = peers.smg(lab, *replicas, flags=flags)

    async def found() -> bool:
        reply = await fetch(process.port, "/readiness")
        return reply.status == 200 and orjson.loads(reply.body)["healthy_workers"] == len(replicas)

    await process.until(found, f"{len(replicas)} healthy workers")
    return process


SUBJECTS: dict[str, Callable[[Lab, Servers], Awaitable[Process]]] = {
    OURS: _gateway,
    RELEASE: _release,
    ROUND_ROBIN: _round_robin,
    LEAST_CONNECTIONS: _least_connections,
    SMG: _smg,
}


def install(names: Sequence[str]) -> None:
    for peer in {name.partition("-")[0] for name in names}:
        peers.install(peer)
