"""Which replica gets a request. Every gateway gives the same answer, with no shared state."""

import hashlib
import math
from collections.abc import Sequence

from gateway.upstream.replica import Replica

# A replica takes no new conversation above this multiple of the mean load.
_LOAD_FACTOR = 1.25
_LEAST_CAP = 2


def choose(replicas: Sequence[Replica], affinity: bytes) -> Replica:
    """Rendezvous hashing, bounded by load: a conversation keeps its replica's prefix cache."""
    if len(replicas) == 1:
        return replicas[0]
    mean = (sum(replica.load for replica in replicas) + 1) / len(replicas)
    cap = max(_LEAST_CAP, math.ceil(_LOAD_FACTOR * mean))
    conversation = hashlib.sha256(affinity).digest()
    return max(
        (replica for replica in replicas if replica.load < cap),
        key=lambda replica: hashlib.sha256(conversation + replica.endpoint.url.encode()).digest(),
    )
