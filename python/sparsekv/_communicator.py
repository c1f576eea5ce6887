"""One trainer's view of a store that several train."""

import sys
import threading
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self, TypeAlias, cast

from numpy.typing import ArrayLike

from sparsekv import _native
from sparsekv._arrays import (
    Floats,
    as_bytes,
    as_floats,
    as_integer,
    as_name,
    as_number,
    as_text,
    choose,
)
from sparsekv._collectives import as_timeout
from sparsekv._errors import ArgumentTypeError
from sparsekv._store import Store
from sparsekv._store_base import StoreBase
from sparsekv._variables import SparseVariable, assign_matrix

Mode: TypeAlias = Literal["sync", "async", "half_async", "geo"]


class Message(NamedTuple):
    """What one trainer sent to another."""

    sender: int
    tag: int
    data: bytes


def make_options(
    mode: Mode,
    job: str | None = None,
    timeout: float | None = None,
    geo_memory: int | str | None = None,
    **counts: int | None,
) -> _native.CommunicatorOptions:
    """An argument that is None keeps the C++ library's default."""
    options = _native.CommunicatorOptions()
    options.mode = choose(mode, "mode", _native.Mode.__members__)
    if job is not None:
        options.job = as_text(job, "job")
    if timeout is not None:
        options.set_timeout(as_number(timeout, "timeout"))
    if geo_memory is not None:
        options.geo_memory_bytes = _native.parse_size(str(geo_memory))
    for name, count in counts.items():
        if count is not None:
            setattr(options, name, as_integer(count, name, 0, 2**31))
    return options


def reason_to_abort(error: object) -> bytes | None:
    """Returns the message that tells other members of an exception. None for a clean exit."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return None
    return f"{type(error).__name__}: {error}".encode(errors="backslashreplace")


def uncaught_exception() -> object:
    """Returns the exception that is ending the program, if any.

    At an interactive prompt the last exception ended nothing, so it is ignored.
    """
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


class Communicator(Store):
    """A store through which several trainers train together, in one of four modes.

    A `with` block starts and stops it. Once a send or another trainer has failed, every later call
    raises that error, until the communicator stops.

    Args:
        store: A client, or a LargeScaleKV that threads share. It stays open when this closes.
        mode: In "sync", step() has the servers average all trainers' gradients and apply them once.
            In "async", pushes are summed by key and sent in the background. In "half_async", step()
            sends the sum of this trainer's threads. In "geo", pushes train a local copy, and the
            servers get the trainers' mean change every `geo_steps` steps.
        rank: This trainer's number. It and `world_size` default to RANK and WORLD_SIZE.
        world_size: How many trainers there are.
        job: Trainers of different jobs are never in one group. It defaults to SPARSEKV_JOB.
        timeout: The longest wait for another trainer, in seconds. It defaults to the client's.
        threads: How many of this trainer's threads meet in step(), in "sync" and "half_async".
        queue_size: How many pushes to one variable may wait in "async". The default is 4.
        geo_steps: How many steps pass between exchanges with the servers in "geo". The default is
            8.
        geo_memory: In "geo", a local copy that outgrows this size is exchanged early. The default
            is 256 MiB.
    """

    def __init__(
        self,
        store: Store,
        mode: Mode = "sync",
        *,
        rank: int | None = None,
        world_size: int | None = None,
        job: str | None = None,
        timeout: float | None = None,
        threads: int = 1,
        queue_size: int | None = None,
        geo_steps: int | None = None,
        geo_memory: int | str | None = None,
    ) -> None:
        if not isinstance(store, Store):
            raise ArgumentTypeError(f"a communicator needs a store, not {store!r}")
        options = make_options(
            mode,
            job,
            timeout,
            geo_memory,
            rank=rank,
            world_size=world_size,
            threads=threads,
            queue_size=queue_size,
            geo_steps=geo_steps,
        )
        self._wrap(_native.Communicator(store._native, options), store)

    def _wrap(self, communicator: _native.Communicator, store: Store | None) -> Self:
        """Finishes construction. `store` is None for a fleet, whose store exists only in C++."""
        self._store = store  # Keeps the store alive, so that it is closed at exit.
        self._communicator = communicator
        self._options = communicator.options()
        super().__init__(communicator.as_store())
        return self

    @property
    def _innermost(self) -> StoreBase:
        return self if self._store is None else self._store._innermost

    @property
    def mode(self) -> Mode:
        """One of "sync", "async", "half_async" and "geo"."""
        return cast(Mode, self._options.mode.name)

    @property
    def rank(self) -> int:
        """This trainer's number, from 0."""
        return self._options.rank

    @property
    def world_size(self) -> int:
        """How many trainers the group began with."""
        return self._options.world_size

    def start(self) -> None:
        """Joins the group of trainers, without waiting for the others.

        If that replaces an earlier group, the servers refuse the earlier group's writes from then
        on.
        """
        self._communicator.start()

    def stop(self) -> None:
        """Flushes and leaves. The other trainers go on."""
        self._communicator.stop()

    def is_running(self) -> bool:
        """Whether it has started, and not stopped."""
        return self._communicator.is_running()

    def step(self) -> None:
        """Ends a batch. In "sync" it returns once the step has been applied."""
        self._communicator.step()

    def finish_thread(self) -> None:
        """For a thread that has run out of data: step() waits for one thread fewer."""
        self._communicator.finish_thread()

    def flush(self) -> None:
        """Returns once the pushes so far are applied. In "sync", unsent pushes count as a step."""
        self._communicator.flush()

    def init_params(self, values: Mapping[str, ArrayLike]) -> dict[str, Floats]:
        """Assigns rank 0's values to these dense variables, and returns them on every trainer.

        Every trainer must call it.
        """
        arrays = {as_name(name): as_floats(value, name) for name, value in values.items()}
        shapes = {name: self._rows.fetch(name).spec.shape or () for name in arrays}
        flat = self._communicator.init_params(arrays)
        return {name: flat[name].reshape(shapes[name]) for name in arrays}

    def pull_dense(self) -> dict[str, Floats]:
        """Returns every dense variable, as this trainer sees it."""
        variables = self.stats().variables.values()
        return self.pull({each.name: None for each in variables if each.spec.shape is not None})

    def recv(self) -> dict[str, Floats]:
        """Flushes, which in "geo" brings in the others' changes, and pulls the dense variables."""
        self.flush()
        return self.pull_dense()

    def push_sparse_param(self, name: str, matrix: ArrayLike) -> None:
        """Assigns the matrix's rows to the keys 0, 1, 2..."""
        assign_matrix(SparseVariable(self, name), matrix)

    def barrier(self, *, timeout: float | None = None) -> None:
        """Waits for every trainer that has not left. A long `timeout` does not hide a death."""
        self._communicator.trainers().all_gather(b"", as_timeout(timeout))

    def send(self, rank: int, data: bytes, *, tag: int = 0) -> None:
        """Puts up to 16 MiB in a trainer's mailbox. One sender's messages arrive once, in order."""
        self._communicator.trainers().send(
            as_integer(rank, "rank", 0, self.world_size - 1),
            as_integer(tag, "tag", -(2**63), 2**63 - 1),
            as_bytes(data, "a message"),
        )

    def receive(self, *, timeout: float | None = None) -> Message:
        """Returns the next message, or raises TimeoutError."""
        return Message(*self._communicator.trainers().receive(as_timeout(timeout)))

    def _end(self, error: object) -> None:
        if (reason := reason_to_abort(error)) is not None:
            self._communicator.abort(reason)
        self.stop()

    def _close_at_exit(self) -> None:
        error, inner = uncaught_exception(), self._innermost
        # A fleet's communicator has no `_store`, and the fleet ends it.
        if self._ends_with_process or self._store is None:
            return
        if error is None and inner._is_on_servers and self.world_size > 1 and self.is_running():
            # Only the exit status can tell sys.exit(1) from the end of the data.
            self._communicator.end_with_process()
            self._ends_with_process = inner._ends_with_process = True
        else:
            self._end(error)

    def __del__(self) -> None:
        # With no caller, Python is discarding the frames that a SystemExit has ended.
        if sys.is_finalizing() or sys._getframe().f_back is not None or "_rows" not in vars(self):
            return
        if threading.current_thread() is threading.main_thread():
            self._close_at_exit()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: Any) -> None:
        """After an exception, the other trainers get an error instead of seeing this one finish."""
        self._end(exception[1])

    def __repr__(self) -> str:
        return f"Communicator(mode={self.mode!r}, rank={self.rank}, world_size={self.world_size})"
