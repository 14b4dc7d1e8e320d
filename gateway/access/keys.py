"""Who is calling, and which models they may use."""

import hashlib
import hmac
from collections.abc import Mapping, Sequence

from gateway.config.settings import Key, Settings
from gateway.core.errors import GatewayError


class Keyring:
    def __init__(self, settings: Settings) -> None:
        keys = [*settings.keys]
        for secret in settings.api_keys:
            # Named by its hash, so that every gateway calls it the same.
            name = hashlib.sha256(b"name:" + secret.encode()).hexdigest()[:16]
            keys.append(Key(name=f"key-{name}", key=secret))
        self.by_name = {key.name: key for key in keys}
        self._keys = [(_digest(key), key) for key in keys]

    def identify(self, headers: Mapping[bytes, bytes]) -> Key | None:
        """None when the gateway has no keys."""
        if not self._keys:
            return None
        scheme, _, secret = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not secret.strip():
            raise GatewayError("invalid_api_key", "Send an API key: Authorization: Bearer KEY.")
        digest = hashlib.sha256(secret.strip()).digest()
        matches = [key for known, key in self._keys if hmac.compare_digest(known, digest)]
        if not matches:
            raise GatewayError("invalid_api_key", "This API key is not one of the gateway's.")
        return matches[0]


def _digest(key: Key) -> bytes:
    if key.key_sha256:
        return bytes.fromhex(key.key_sha256)
    return hashlib.sha256((key.key or "").encode()).digest()


def may_use(key: Key | None, names: Sequence[str]) -> bool:
    """`names` are a model's name and aliases."""
    if key is None or key.models is None:
        return True
    return any(name in key.models for name in names)
