"""Whether the models of new settings can take over from those that serve."""

from gateway.catalog import Catalog, Entry, models_of
from gateway.core.generator import Generator
from gateway.pipeline.job import ServedModel
from gateway.upstream.pooled import PooledGenerator


def stranded(old: Catalog, new: Catalog) -> str | None:
    """Says so if a name that works in `old` leads, in `new`, to a model that cannot answer."""
    for before in old.entries:
        working = [model for model in models_of(before) if _works(model)]
        failing = {model.options.name for model in models_of(before) if model not in working}
        for name in before.names if working else ():
            entry = new.get(name)
            for model in models_of(entry) if entry else ():
                if model.options.name not in failing and not _is_covered(model, entry, new):
                    return f"requests for {name!r} would fail: {_why_not_ready(model)}"
    return None


def is_answering(generator: Generator) -> bool:
    """Whether one of its backends passes its checks."""
    if isinstance(generator, PooledGenerator):
        return any(replica.problem is None for replica in generator.pool.replicas)
    return generator.is_ready


def _works(model: ServedModel) -> bool:
    return model.generator.is_ready and is_answering(model.generator)


def _is_covered(model: ServedModel, entry: Entry | None, catalog: Catalog) -> bool:
    named = model.options.fallback or (entry and entry.options.fallback)
    fallback = catalog.get(named) if named else None
    others = models_of(fallback) if fallback else []
    return model.generator.is_ready or (bool(others) and all(map(_works, others)))


def _why_not_ready(model: ServedModel) -> str:
    replicas = model.generator.pool.replicas if isinstance(model.generator, PooledGenerator) else []
    for replica in replicas:
        if replica.problem and replica.checked:
            return f"{replica.endpoint.url}: {replica.problem.rstrip('.')}"
    return f"no model has been found at {', '.join(model.options.backends)}"


def share_replicas(one: Generator, other: Generator) -> bool:
    return (
        isinstance(one, PooledGenerator)
        and isinstance(other, PooledGenerator)
        and one.pool is other.pool
    )
