"""Pipeline parallelism: a model's stages run in separate processes, and exchange arrays."""

import io
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sparsekv import _native
from sparsekv._arrays import as_array, as_integer, as_number, as_text
from sparsekv._collectives import as_timeout, file_shard, join_group
from sparsekv._communicator import reason_to_abort
from sparsekv._errors import ArgumentError, ArgumentTypeError, DeadlineError, Error, FullError
from sparsekv._store import Store

_T = TypeVar("_T")
_DRAIN_SECONDS = 0.05
# A message's tag is its micro-batch's number times _KINDS, plus one of these.
_FORWARD, _BACKWARD, _FINISHED, _STOPPED = range(_KINDS := 4)


class MicroBatch(NamedTuple):
    """Named arrays, and the number that their micro-batch has in every stage."""

    number: int
    arrays: dict[str, NDArray[Any]]


def _pack(arrays: Mapping[str, ArrayLike]) -> bytes:
    buffer = io.BytesIO()
    for name, value in arrays.items():
        array = as_array(value, name)
        if array.dtype.hasobject:
            raise ArgumentTypeError(f"{name} must be an array of numbers or text")
        np.save(buffer, np.frombuffer(as_text(name, "a name").encode(), np.uint8))
        np.save(buffer, array)
    return buffer.getvalue()


def _unpack(data: bytes) -> dict[str, NDArray[Any]]:
    buffer = io.BytesIO(data)
    arrays = {}
    while buffer.tell() < len(data):
        name = np.load(buffer).tobytes().decode()
        arrays[name] = np.load(buffer)
    return arrays


class HeterClient:
    """One worker of a pipeline, which sends arrays to the next stage and gradients back.

    Use it in a `with` block, from one thread. A worker that fails or dies makes the others' calls
    raise. Leaving the block early stops every stage, except in the first, where it only means that
    this worker has no more data.

    Args:
        store: Carries the messages, of up to 16 MiB each.
        stages: How many workers each stage has, such as [4, 1].
        rank: This worker's number, counted through the stages in order. The default is RANK.
        in_flight: How many of a first-stage worker's micro-batches may await their gradients.
        timeout: Seconds within which a dead worker is noticed, and the default wait for a message.
        name: Tells apart the pipelines of one store.
        job: Workers of different jobs are never in one pipeline. It defaults as for Communicator.
    """

    def __init__(
        self,
        store: Store,
        stages: Sequence[int] = (1, 1),
        *,
        rank: int | None = None,
        in_flight: int = 4,
        timeout: float = 60,
        name: str = "",
        job: str | None = None,
    ) -> None:
        counts = [as_integer(count, "a stage's workers", 1, 4096) for count in stages]
        if len(counts) < 2:
            raise ArgumentError(f"a pipeline needs two stages or more, not {len(counts)}")
        ends = list(itertools.accumulate(counts))
        self._ranks = [range(end - count, end) for count, end in zip(counts, ends, strict=True)]
        self._size = ends[-1]
        self.rank = as_integer(
            _native.Role().index if rank is None else rank, "rank", 0, ends[-1] - 1
        )
        self.stage = sum(self.rank >= end for end in ends)
        self.in_flight = as_integer(in_flight, "in_flight", 1, 1024)
        # The workers of the stage before that have not finished.
        self._upstream = set(self._ranks[self.stage - 1] if self.stage else ())
        # The sender of each micro-batch that this worker has received and not yet answered.
        self._senders: dict[int, int] = {}
        self._awaited: set[int] = set()  # Micro-batches sent forward, whose gradients are due.
        # Messages received and not yet returned, indexed by _FORWARD and _BACKWARD.
        self._inbox: tuple[deque[MicroBatch], deque[MicroBatch]] = deque(), deque()
        self._sent = 0
        self._sender = ThreadPoolExecutor(1, "sparsekv-pipeline")
        self._stopped_by: int | None = None
        self._group = join_group(
            store,
            f"pipeline {name}".strip(),
            _native.Role().job if job is None else job,
            self.rank,
            self._size,
            as_number(timeout, "timeout"),
        )

    @property
    def pending(self) -> int:
        """How many micro-batches this worker has sent forward, and has no gradients for."""
        return len(self._awaited)

    def get_heter_file_shard(self, files: Iterable[_T]) -> list[_T]:
        """Splits the files among this stage's workers, and returns this one's contiguous share."""
        peers = self._ranks[self.stage]
        return file_shard(files, peers.index(self.rank), len(peers))

    def send_forward(self, arrays: Mapping[str, ArrayLike], number: int | None = None) -> int:
        """Sends to the next stage's workers in turn, and returns the micro-batch's number.

        A middle stage gives the `number` that it received.
        """
        if self.stage + 1 == len(self._ranks):
            raise ArgumentError("the last stage has none to send forward to")
        if self.stage == 0 and number is None:
            if self.pending >= self.in_flight:
                raise FullError(
                    f"{self.pending} micro-batches are in flight; receive_backward first"
                )
            number = self._sent * self._size + self.rank
        elif number is None or number not in self._senders or number in self._awaited:
            raise ArgumentError(f"this worker has no micro-batch {number} to pass on")
        following = self._ranks[self.stage + 1]
        self._send(following[(self.rank + self._sent) % len(following)], _FORWARD, number, arrays)
        self._sent += 1
        self._awaited.add(number)
        return number

    def send_backward(self, number: int, gradients: Mapping[str, ArrayLike]) -> None:
        """Sends a micro-batch's gradients back. Every micro-batch needs an answer, even {}."""
        if number not in self._senders:
            raise ArgumentError(f"this worker has no micro-batch {number} to answer")
        self._send(self._senders[number], _BACKWARD, number, gradients)
        del self._senders[number]

    def receive_forward(self, *, timeout: float | None = None) -> MicroBatch | None:
        """Returns the next micro-batch from the stage before.

        It returns None once that stage has finished, or the pipeline has been stopped.
        """
        while not self._inbox[_FORWARD] and self._upstream and self._stopped_by is None:
            self._receive(timeout)
        return (
            self._inbox[_FORWARD].popleft() if self._inbox[_FORWARD] and self.is_running() else None
        )

    def receive_backward(self, *, timeout: float | None = None) -> MicroBatch:
        """Returns the gradients of one of the pending micro-batches."""
        if not self._awaited:
            raise ArgumentError("no micro-batch is pending")
        while not self._inbox[_BACKWARD]:
            self._receive(timeout)
        batch = self._inbox[_BACKWARD].popleft()
        self._awaited.discard(batch.number)
        return batch

    def receive(self, *, timeout: float | None = None) -> tuple[bool, MicroBatch] | None:
        """For a middle stage: returns the next message from either direction, or None at the end.

        The result is (True, micro-batch) from the stage before, or (False, gradients) from the
        next.
        """
        while not any(self._inbox) and (self._upstream or self._awaited) and self.is_running():
            self._receive(timeout)
        if not self.is_running() or not any(self._inbox):
            return None
        if self._inbox[_BACKWARD]:
            return False, self.receive_backward()
        return True, self._inbox[_FORWARD].popleft()

    def is_running(self) -> bool:
        """False once this worker has stopped, or has heard that another has stopped them all."""
        return self._stopped_by is None

    def stop(self) -> None:
        """Stops every worker of every stage."""
        self._leave(_STOPPED, range(self._size))

    def __iter__(self) -> Iterator[MicroBatch]:
        return iter(self.receive_forward, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if self.is_running() and (reason := reason_to_abort(error)) is not None:
            self._group.abort(reason)
            self._stopped_by = self.rank
            return
        while self.stage == 0 and self._awaited and self.is_running():
            self._receive(None)
            self._awaited -= {batch.number for batch in self._inbox[_BACKWARD]}
        if self._upstream or self._senders or self._awaited:
            self.stop()
        else:
            self._leave(_FINISHED, itertools.chain(*self._ranks[self.stage + 1 : self.stage + 2]))

    def _leave(self, kind: int, told: Iterable[int]) -> None:
        if self._stopped_by is None:
            self._stopped_by = self.rank
            for rank in told:
                # That worker may have left already. If the pipeline has failed, the worker will
                # hear of it anyway.
                with suppress(Error):
                    self._group.send(rank, kind, b"")
        with suppress(Error):
            self._group.leave()

    def _check_running(self) -> None:
        if self._stopped_by is not None:
            raise Error(f"rank {self._stopped_by} has stopped the pipeline")

    def _send(self, rank: int, kind: int, number: int, arrays: Mapping[str, ArrayLike]) -> None:
        self._check_running()
        data = _pack(arrays)
        try:
            sent = self._sender.submit(self._group.send, rank, number * _KINDS + kind, data)
            # The send waits while the group's mailboxes are full, and the messages that fill them
            # may be for this worker. So keep receiving.
            while wait([sent], _DRAIN_SECONDS).not_done:
                with suppress(DeadlineError):
                    while self.is_running():
                        self._receive(0)
            sent.result()
        except Error:
            # If the recipient has left, its last message explains why, so read it first.
            with suppress(Error):
                while self.is_running():
                    self._receive(0)
            # Gradients for a pipeline that has stopped are of no use.
            if kind == _BACKWARD and not self.is_running():
                return
            self._check_running()
            raise

    def _receive(self, timeout: float | None) -> None:
        self._check_running()
        sender, tag, data = self._group.receive(as_timeout(timeout))
        number, kind = divmod(tag, _KINDS)
        if kind == _STOPPED:
            self._stopped_by = sender
        elif kind == _FINISHED:
            self._upstream.discard(sender)
        else:
            self._inbox[kind].append(MicroBatch(number, _unpack(data)))
            if kind == _FORWARD:
                self._senders[number] = sender
