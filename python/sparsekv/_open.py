"""The store in this process, and the client of servers."""

import os
import re
import sys
import threading
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

from sparsekv import _logging, _native
from sparsekv._arrays import PathLike, as_integer, as_number, as_path, as_save_path, as_text, choose
from sparsekv._errors import AccessError, ArgumentError
from sparsekv._spec import DType
from sparsekv._store import Store
from sparsekv._token import Token

Durability: TypeAlias = Literal["log", "sync", "none"]

_ADDRESSES = re.compile(r"(grpc|unix)://.*|[^/]+:\d+")
_QUIET_SECONDS = 2  # How long `connect` waits before it tells a terminal why.


def optional_path(path: PathLike | None) -> bytes:
    """Returns an absolute path, so that a later chdir does not affect it, or b"" for no path."""
    return b"" if path is None or path in ("", b"") else os.path.abspath(as_path(path))


def store_options(
    dir: PathLike | None, memory: int | str | None, durability: Durability
) -> _native.StoreOptions:
    return _native.StoreOptions(
        optional_path(dir),
        0 if memory is None else _native.parse_size(str(memory)),
        choose(durability, "durability", _native.Durability.__members__),
    )


def client_options(
    timeout: float,
    token: str | None,
    wire_dtype: DType,
    tls_ca: PathLike | None,
    tls_cert: PathLike | None,
    tls_key: PathLike | None,
    shared_memory: bool = True,
    token_file: PathLike | None = None,
) -> _native.ClientOptions:
    secret = os.environ.get("SPARSEKV_TOKEN", "") if token is None else token
    return _native.ClientOptions(
        as_number(timeout, "timeout"),
        as_text(secret, "the token"),
        optional_path(tls_ca),
        optional_path(tls_cert),
        optional_path(tls_key),
        choose(wire_dtype, "wire_dtype", _native.DType.__members__),
        bool(shared_memory),
        optional_path(token_file),
    )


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
        if isinstance(dir, str) and _ADDRESSES.fullmatch(dir):
            raise ArgumentError(
                f"{dir!r} looks like an address: use connect, or write './{dir}' for a directory"
            )
        self._dir = optional_path(dir)
        _logging.start()
        super().__init__(_native.open(store_options(dir, memory, durability)))

    def __repr__(self) -> str:
        return f"LargeScaleKV({os.fsdecode(self._dir)!r})" if self._dir else "LargeScaleKV()"


class ReadOnlyStore(Store):
    """A copy of a save or of a stopped store. See open."""

    def __init__(self, path: bytes, options: _native.StoreOptions) -> None:
        self._path = path
        _logging.start()
        super().__init__(_native.open(options))

    def __repr__(self) -> str:
        return f"ReadOnlyStore({os.fsdecode(self._path)!r})"


def open(
    path: PathLike,
    *,
    follow: bool = False,
    memory: int | str | None = None,
    scratch: PathLike | None = None,
    partial: bool = False,
) -> ReadOnlyStore:
    """Returns a read-only store of a save, or of the data directory of a stopped store.

    Args:
        path: The save or data directory, which is only read. For several servers, it is the folder
            that has their directories, such as the --dir of `sparsekv launch`.
        follow: Picks up each new save at `path`, where there need not be one yet. A pull never
            mixes the variables of two saves.
        memory: The budget, in bytes or as "8GiB". The default is half of the machine's memory.
        scratch: Where the rows beyond the budget go until the store closes. The default is the
            system's temporary directory.
        partial: Accepts the directory of one of several servers, which has a part of each table.
    """
    options = store_options(scratch, memory, "none")
    source = as_save_path(path, absolute=True)
    options.set_source(source, bool(follow), bool(partial))
    return ReadOnlyStore(source, options)


class Client(Store):
    """A store on servers. See connect."""

    _is_on_servers = True

    def __init__(self, addresses: str, timeout: float, token: Token | None, *options: Any) -> None:
        self._addresses, self._options = addresses, (timeout, token, *options)
        secret = None if token is None else token.secret
        _logging.start()
        try:
            super().__init__(_native.connect(addresses, client_options(timeout, secret, *options)))
        except AccessError as error:
            if token is None or secret is not None:
                raise
            raise AccessError(
                f"a pickle does not hold the servers' token, so set SPARSEKV_TOKEN to it: {error}"
            ) from None

    def resize(self, count: int | None = None, *, copies: int | None = None) -> None:
        """Changes the number of shares, or of each share's copies, while training goes on.

        It needs a cluster under etcd, with enough spares. After an error or Ctrl-C, the cluster is
        whole in the old layout or in the new, and the call can be repeated.
        """
        if count is None and copies is None:
            raise ArgumentError("give count or copies")
        self._native.resize(
            None if count is None else as_integer(count, "count", 1, 1024),
            None if copies is None else as_integer(copies, "copies", 1, 5),
        )

    def drain(self, address: str) -> None:
        """Hands the work of the server at "host:port" to others, so that it can be stopped."""
        self._native.drain(as_text(address, "address"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._addresses, *self._options)

    def __repr__(self) -> str:
        return f"Client({self._addresses!r})"


def connect(
    addresses: str | Iterable[str] | None = None,
    *,
    timeout: float = 60,
    token: str | None = None,
    token_file: PathLike | None = None,
    tls_ca: PathLike | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    wire_dtype: DType = "float32",
    shared_memory: bool = True,
) -> Client:
    """Returns a client of the servers, waiting for them to start.

    It can be passed to other processes through multiprocessing or Ray, and its token goes along.
    A pickle in a file does not hold the token, so whoever loads that needs SPARSEKV_TOKEN.

    Args:
        addresses: "host:port,host:port" or a list, with every server once, in any order.
            Under etcd, any one is enough. An address may also be "unix:///path". The default is
            SPARSEKV_SERVERS.
        timeout: The seconds that a call may take. Within that time it is retried, even across a
            server's restart. Saves and loads may take longer.
        token: The servers' token. The default is SPARSEKV_TOKEN.
        token_file: A file whose first line is the token. It and the files for TLS may be replaced
            while the client runs.
        tls_ca: Turns TLS on. A PEM file of the authority behind the servers' certificates.
        tls_cert: A PEM certificate, for servers that check their clients'.
        tls_key: That certificate's private key.
        wire_dtype: The type in which sparse variables' gradients travel, as do pulls that ask only
            for weights. "bfloat16" halves the traffic, and has the range of float32.
        shared_memory: Passes keys and rows through shared memory to each server on this host.
    """
    if addresses is None and not (addresses := _native.Role().servers):
        raise ArgumentError("give the servers' addresses, or set SPARSEKV_SERVERS")
    each = [addresses] if isinstance(addresses, str) else addresses
    joined = ",".join(as_text(address, "an address") for address in each)
    if token is not None and token_file is not None:
        raise ArgumentError("give token or token_file, and not both")
    held = None if token is None else Token.of(as_text(token, "the token"))
    waiting = f"sparsekv: waiting up to {timeout} s for the servers at {joined}\n"
    notice = threading.Timer(_QUIET_SECONDS, lambda: sys.stderr.write(waiting))
    if sys.stderr and sys.stderr.isatty():
        notice.start()
    try:
        tls = tls_ca, tls_cert, tls_key
        return Client(
            joined, timeout, held, wire_dtype, *tls, shared_memory, optional_path(token_file)
        )
    finally:
        notice.cancel()
