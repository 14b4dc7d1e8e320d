"""Who is calling, and which models they may use."""

import hashlib
from collections.abc import Mapping, Sequence

from gateway.config.settings import Key, Settings
from gateway.core.errors import GatewayError


class Keyring:
    def __init__(self, settings: Settings) -> None:
        keys = [*settings.keys]
        for secret in settings.api_keys:
            # Named by its hash, so that every gateway calls it the same.
            name = hashlib.sha256(b"name:" + secret.encode()).hexdigest()[:16]
            keys.append(Key(name=f"key-{name}", key=[secret]))
        self.by_name = {key.name: key for key in keys}
        # A look-up's timing can tell of a hash at most, and that does not lead to a secret.
        self._by_digest = {digest: key for key in keys for digest in key.digests}

    def identify(self, headers: Mapping[bytes, bytes]) -> Key | None:
        """None when the gateway has no keys.

        Some clients send both headers, with a placeholder or a proxy's token in one. So either
        may hold the key, and the bearer counts if both do.
        """
        if not self._by_digest:
            return None
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        bearer = bearer.strip() if scheme.lower() == b"bearer" else b""
        sent = (bearer, headers.get(b"x-api-key", b"").strip())
        for secret in sent:
            if secret and (key := self._by_digest.get(hashlib.sha256(secret).digest())):
                return key
        if any(sent):
            raise GatewayError("invalid_api_key", "This API key is not one of the gateway's.")
        message = "Send an API key: Authorization: Bearer KEY, or x-api-key: KEY."
        raise GatewayError("invalid_api_key", message)


def may_use(key: Key | None, names: Sequence[str]) -> bool:
    """`names` are a model's name and aliases."""
    if key is None or key.models is None:
        return True
    return any(name in key.models for name in names)
