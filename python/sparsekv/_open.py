"""The store in this process, and the client of servers."""

import os
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal, TypeAlias

from sparsekv import _native
from sparsekv._arrays import PathLike, as_number, as_path, as_text, choose
from sparsekv._store import Store

Durability: TypeAlias = Literal["log", "sync", "none"]


class LargeScaleKV(Store):
    """A store in this process.

    Args:
        dir: Where rows spill and persist. Without it the store is memory only.
        memory: The budget for all variables, in bytes or as "8GiB". The default is half of the
            machine's memory, or three quarters without `dir`.
        durability: What an acknowledged write survives: a crash of the process ("log"), power loss
            ("sync"), or only a clean close ("none").
    """

    def __init__(
        self,
        dir: PathLike | None = None,
        *,
        memory: int | str | None = None,
        durability: Durability = "log",
    ) -> None:
        # A later chdir must not move the store's files.
        self._dir = b"" if dir is None else os.path.abspath(as_path(dir))
        level = choose(durability, "durability", _native.Durability.__members__)
        super().__init__(_native.open(self._dir, None if memory is None else str(memory), level))

    def __repr__(self) -> str:
        return f"LargeScaleKV({os.fsdecode(self._dir)!r})" if self._dir else "LargeScaleKV()"


class Client(Store):
    """A store on servers. See connect."""

    def __init__(self, addresses: str | Iterable[str], *, timeout: float = 60) -> None:
        each = [addresses] if isinstance(addresses, str) else addresses
        self._addresses = ",".join(as_text(address, "an address") for address in each)
        self._options = {"timeout": timeout}
        options = _native.ClientOptions(as_number(timeout, "timeout"))
        super().__init__(_native.connect(self._addresses, options))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Client, **self._options), (self._addresses,)

    def __repr__(self) -> str:
        return f"Client({self._addresses!r})"


def connect(addresses: str | Iterable[str], *, timeout: float = 60) -> Client:
    """Returns a client of the servers, waiting for them to start. It can be pickled.

    Args:
        addresses: "host:port,host:port" or a list, with every server once, in any order.
        timeout: Seconds for each call, which is retried meanwhile, across a server's restart too.
            Saves and loads may take longer.
    """
    return Client(addresses, timeout=timeout)
