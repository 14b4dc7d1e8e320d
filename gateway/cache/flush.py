"""Deletes the cached answers from a Redis that may hold much else."""

from typing import Any

from redis.exceptions import RedisClusterException, RedisError

from gateway.cache.key import ANSWERS
from gateway.cache.redis import close, connect
from gateway.core.errors import SetupError

_PATTERN = ANSWERS + "[0-9a-f]" * 64
_BATCH = 500
_SECONDS = 10.0


async def flush_answers(url: str) -> int:
    """How many were deleted. It goes in batches, so that Redis keeps serving meanwhile."""
    try:
        client = connect(url, _SECONDS)
    except (ValueError, TypeError, RedisError, RedisClusterException):  # may quote the password
        raise SetupError("redis: the URL has a wrong port, database or option") from None
    deleted = 0
    batch: list[Any] = []
    try:
        # A cluster's client scans every primary, and deletes slot by slot.
        async for key in client.scan_iter(match=_PATTERN, count=_BATCH):
            batch.append(key)
            if len(batch) == _BATCH:
                deleted += await client.unlink(*batch)
                batch.clear()
        return deleted + (await client.unlink(*batch) if batch else 0)
    except (RedisError, RedisClusterException, OSError) as error:
        reason = str(error) or type(error).__name__
        raise SetupError(f"redis failed after {deleted} answers were deleted: {reason}") from None
    finally:
        await close(client, _SECONDS)
