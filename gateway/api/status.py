"""GET /status: what an operator needs to know now. It calls no backend and no Redis."""

import time
from collections.abc import Iterable

from gateway.api.http.exchange import Exchange
from gateway.api.service import Service
from gateway.config.settings import Key
from gateway.core.errors import GatewayError
from gateway.core.request import Json
from gateway.core.version import __version__
from gateway.pipeline.job import ServedModel
from gateway.upstream.pool import Pool
from gateway.upstream.pooled import PooledGenerator
from gateway.upstream.replica import Replica

_BEST_TO_WORST = ("healthy", "unchecked", "other_model", "failing", "down")


async def status(service: Service, exchange: Exchange, key: Key | None) -> None:
    if not (key and key.admin):  # it shows addresses, so a gateway without keys refuses too
        raise GatewayError("admin_required", "/status needs an API key that has admin: true.")
    state, settings = service.state, service.settings
    workers = (await state.ask_workers() if state.ask_workers else []) or [own_status(service)]
    splits = [
        {
            "name": split.name,
            "aliases": split.options.aliases,
            "split": {side.name: weight for side, weight in split.weights.items()},
        }
        for split in service.catalog.splits
    ]
    links = [worker["redis"] for worker in workers if worker["redis"]]
    exchange.reply_headers.append((b"cache-control", b"no-store"))
    await exchange.respond_json(
        {
            "version": __version__,
            "workers": {"wanted": settings.workers, "answering": len(workers)},
            "models": list(map(_whole_model, _grouped("name", "models", workers))),
            "splits": splits,
            "memory_held_bytes": sum(worker["memory_held_bytes"] for worker in workers),
            "redis": min(links, key=lambda link: link["up"], default=None),
            "last_reload": state.last_reload,
        }
    )


def own_status(service: Service) -> Json:
    """This process's part."""
    redis = service.state.redis
    return {
        "models": [_model(model) for model in service.catalog.models],
        "memory_held_bytes": service.state.memory.held,
        "redis": redis and {"address": redis.address, "up": redis.up, "problem": redis.problem},
    }


def _model(model: ServedModel) -> Json:
    generator = model.generator
    pool = generator.pool if isinstance(generator, PooledGenerator) else None
    return {
        "name": model.name,
        "aliases": model.options.aliases,
        "fallback": model.options.fallback,
        "ready": generator.is_ready,
        "queue": {
            "in_flight": model.queue.held,
            "queued": model.queue.waiting,
            "places": generator.places,
            "places_in_use": model.places.held,
            "waiting_for_place": model.places.waiting,
        },
        "replicas": [_replica(replica, pool) for replica in pool.replicas] if pool else [],
    }


def _replica(replica: Replica, pool: Pool) -> Json:
    dialect, fault = replica.dialect, replica.last_fault
    return {
        "address": replica.endpoint.url,
        "engine": dialect and f"{dialect.name} {dialect.facts.version}".strip(),
        "health": _health(replica, pool),
        "load": replica.load,
        "last_fault": fault
        and {
            "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(fault.time)),
            "message": fault.message,
        },
    }


def _health(replica: Replica, pool: Pool) -> str:
    if replica.problem is not None:
        return "down" if replica.checked or replica.last_fault else "unchecked"
    if pool.identity is not None and replica.identity != pool.identity:
        return "other_model"
    return "healthy" if replica.available else "failing"


def _grouped(by: str, listing: str, views: Iterable[Json]) -> list[list[Json]]:
    """For each thing in the views' `listing`, what each view says of it."""
    groups: dict[str, list[Json]] = {}
    for view in views:
        for one in view[listing]:
            groups.setdefault(one[by], []).append(one)
    return list(groups.values())


def _whole_model(views: list[Json]) -> Json:
    queues = [view["queue"] for view in views]
    counts = {name: [queue[name] for queue in queues] for name in queues[0]}
    return views[0] | {
        "ready": all(view["ready"] for view in views),
        "queue": {name: None if None in each else sum(each) for name, each in counts.items()},
        "replicas": list(map(_whole_replica, _grouped("address", "replicas", views))),
    }


def _whole_replica(views: list[Json]) -> Json:
    faults = [view["last_fault"] for view in views if view["last_fault"]]
    return max(views, key=lambda view: _BEST_TO_WORST.index(view["health"])) | {
        "load": sum(view["load"] for view in views),
        "last_fault": max(faults, key=lambda fault: fault["time"], default=None),
    }
