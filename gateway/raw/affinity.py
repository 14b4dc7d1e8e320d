"""What routing is told of a choice's prompt."""

from gateway.core.request import BackendCall, Chat
from gateway.raw.prepared import Prepared
from gateway.upstream.routing.affinity import NO_PREFIX, Affinity, affinity_of


def affinity_for(prepared: Prepared, call: BackendCall, index: int) -> Affinity:
    if len(prepared.profile.backends.pool.replicas) < 2:
        return NO_PREFIX
    request = prepared.request
    prompt = prepared.prompts[index // request.n]
    messages = request.input.messages if isinstance(request.input, Chat) else ()
    # An engine keeps a cache apart for each salt and for each adapter.
    scope = f"{call.sampling.cache_salt or ''}\0{call.adapter or ''}"
    return affinity_of(prompt, messages, scope, call.prompt.tokens, call.stream)
