"""One program for all of a job's servers and trainers, whose roles the environment gives.

fleet.init()
if fleet.is_server():
    fleet.init_server("data")
    fleet.run_server()
else:
    comm = fleet.init_worker("sync")
    ...
fleet.stop()
"""

import atexit
import os

from sparsekv import _caches, _logging, _native
from sparsekv._arrays import PathLike, as_path, as_save_path, as_text
from sparsekv._communicator import (
    Communicator,
    Mode,
    make_options,
    reason_to_abort,
    uncaught_exception,
)
from sparsekv._errors import Error
from sparsekv._open import Durability, client_options, optional_path, store_options
from sparsekv._spec import DType
from sparsekv.fleet import _process, util

__all__ = [
    "init",
    "init_model",
    "init_server",
    "init_worker",
    "is_first_worker",
    "is_server",
    "is_worker",
    "run_server",
    "save_model",
    "server_index",
    "server_num",
    "stop",
    "util",
    "worker_index",
    "worker_num",
]


def init(
    *,
    timeout: float = 60,
    token: str | None = None,
    tls_ca: PathLike | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    wire_dtype: DType = "float32",
) -> None:
    """Reads this process's role. The arguments are those of sparsekv.connect."""
    if _process.fleet is not None:
        raise Error("fleet.init() has been called; call fleet.stop() first")
    options = client_options(timeout, token, wire_dtype, tls_ca, tls_cert, tls_key)
    _logging.start()
    _process.role = _native.Role()
    _process.fleet = _native.Fleet(_process.role, options)


def is_server() -> bool:
    """Whether this process is a server."""
    return _process.get_role().is_server


def is_worker() -> bool:
    """Whether this process is a trainer."""
    return not is_server()


def is_first_worker() -> bool:
    """Whether this process is trainer 0."""
    return is_worker() and worker_index() == 0


def worker_index() -> int:
    """This trainer's rank, or -1 on a server."""
    return -1 if is_server() else _process.get_role().index


def worker_num() -> int:
    """How many trainers there are."""
    return _process.get_role().workers


def server_index() -> int:
    """This server's index, or -1 on a trainer."""
    return _process.get_role().index if is_server() else -1


def server_num() -> int:
    """How many servers there are."""
    return len(_process.get_role().servers)


def init_server(
    dir: PathLike | None = None,
    *,
    memory: int | str | None = None,
    durability: Durability = "log",
    listen: str = "",
    save_root: PathLike = ".",
    insecure: bool = False,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    tls_ca: PathLike | None = None,
    metrics: str = "",
) -> None:
    """Opens this server's share of the store, in `dir`/server-N, and serves it.

    It listens on its address among the servers unless `listen` gives another. The other arguments
    are the flags of `sparsekv serve`.
    """
    own = None if dir is None else os.path.join(as_path(dir), b"server-%d" % server_index())
    server = _native.ServerOptions(
        as_text(listen, "listen"),
        as_save_path(save_root),
        bool(insecure),
        optional_path(tls_cert),
        optional_path(tls_key),
        optional_path(tls_ca),
        as_text(metrics, "metrics"),
    )
    _process.get_fleet().init_server(store_options(own, memory, durability), server)


def run_server() -> None:
    """Serves until every trainer has stopped. Raises if the trainers fail and do not restart."""
    _process.get_fleet().run_server()


def init_worker(
    mode: Mode = "sync",
    *,
    timeout: float | None = None,
    threads: int = 1,
    queue_size: int | None = None,
    geo_steps: int | None = None,
    geo_memory: int | str | None = None,
) -> Communicator:
    """Returns a Communicator that has started.

    With no servers, the only trainer gets a store in its own memory.
    """
    options = make_options(
        mode, None, timeout, geo_memory, threads=threads, queue_size=queue_size, geo_steps=geo_steps
    )
    communicator = _process.get_fleet().init_worker(options)
    return Communicator.__new__(Communicator)._wrap(communicator, None)


def init_model(directory: PathLike) -> None:
    """Loads a save. Every trainer calls it, and the first does the work."""
    path = as_save_path(directory)
    with _caches.replacing(None):
        _process.get_fleet().init_model(path)


def save_model(directory: PathLike, *, incremental: bool = False) -> None:
    """Saves every variable, once all trainers have flushed. Every trainer calls it."""
    path = as_save_path(directory)
    # Write every pass cache back, since one may reach the fleet's servers through its own client.
    _caches.write_back(None)
    _process.get_fleet().save_model(path, bool(incremental))


def stop() -> None:
    """A trainer flushes and leaves. A server closes its store. It is also called at exit."""
    fleet, _process.fleet = _process.fleet, None
    if fleet is not None:
        try:
            fleet.stop()
        finally:
            _logging.drain()


@atexit.register
def _stop_at_exit() -> None:
    if (fleet := _process.fleet) is None:
        return
    if reason := reason_to_abort(uncaught_exception()):
        fleet.abort(reason)
    elif is_worker() and server_num() > 0:
        # Only the exit status can tell sys.exit(1) from the end of the data.
        fleet.end_with_process()
        return
    stop()
