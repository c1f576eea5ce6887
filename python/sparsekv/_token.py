"""Wraps the servers' token so that it can reach other processes but never a file."""

import hashlib
import secrets
import sys
from typing import Any

_RAY_NAMESPACE = "sparsekv"

# Every Token with a secret that this process has seen, by its ticket.
_known: dict[bytes, "Token"] = {}


class Token:
    """A secret whose pickle holds only a random ticket. The secret itself travels apart.

    Unpickling finds the secret in one of three ways. The process that made the pickle remembers it.
    multiprocessing sends it through its pipes. On Ray it is kept in the cluster's key-value store,
    masked with the ticket. Anywhere else, `secret` is None.
    """

    def __init__(self, ticket: bytes, secret: str | None) -> None:
        # Imported here, so that programs without a token do not load multiprocessing.
        from multiprocessing.reduction import ForkingPickler

        self._ticket, self.secret = ticket, secret
        if secret is not None:
            _known[ticket] = self
        ForkingPickler.register(Token, Token._reduce_with_secret)

    @staticmethod
    def of(secret: str) -> "Token":
        same = [token for token in _known.copy().values() if token.secret == secret]
        return same[0] if same else Token(secrets.token_bytes(32), secret)

    def _reduce_with_secret(self) -> tuple[Any, ...]:
        return Token, (self._ticket, self.secret)

    def __reduce__(self) -> tuple[Any, ...]:
        # Ray writes some of its pickles to files, so even on Ray the pickle lacks the secret.
        if self.secret is not None and (store := _ray_store()) is not None:
            masked = _mask(self.secret.encode(), self._ticket)
            store._internal_kv_put(_ray_key(self._ticket), masked, namespace=_RAY_NAMESPACE)
        return _redeem, (self._ticket,)

    def __repr__(self) -> str:
        return "Token(...)"


def _redeem(ticket: bytes) -> Token:
    if ticket in _known:
        return _known[ticket]
    store = _ray_store()
    masked = store and store._internal_kv_get(_ray_key(ticket), namespace=_RAY_NAMESPACE)
    return Token(ticket, None if masked is None else _mask(masked, ticket).decode())


def _ray_store() -> Any:
    """Ray's key-value store, or None if this process is not in a Ray cluster."""
    if "ray" not in sys.modules:
        return None
    from ray.experimental import internal_kv

    return internal_kv if internal_kv._internal_kv_initialized() else None


def _ray_key(ticket: bytes) -> str:
    return hashlib.sha256(ticket).hexdigest()


def _mask(data: bytes, ticket: bytes) -> bytes:
    """XORs the data with a pad made from the ticket, so masking twice restores the data.

    The secret is masked because Ray's store outlives the job, and other jobs can list it.
    """
    pad = hashlib.shake_256(ticket).digest(len(data))
    return bytes(a ^ b for a, b in zip(data, pad, strict=True))
