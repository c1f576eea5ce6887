"""What the ranks of a job do together: exchange bytes, and change the store once for all."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch.distributed as dist

from sparsekv import _errors
from sparsekv._collectives import LONGEST_TIMEOUT
from sparsekv._communicator import Communicator
from sparsekv._errors import Error

# Takes this rank's bytes, and returns those of every rank that has not left, in rank order.
Gather: TypeAlias = Callable[[bytes], list[bytes]]

_PIECE_BYTES = 1 << 20


def has_several_ranks(store: object) -> bool:
    return isinstance(store, Communicator) and store.world_size > 1 and store.is_running()


def torch_world_size(group: "dist.ProcessGroup | None") -> int | None:
    """None unless torch.distributed is in use."""
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else None


def gather_over_communicator(communicator: Communicator, data: bytes) -> list[bytes]:
    trainers = communicator._communicator.trainers()
    rounds: list[list[bytes | None]] = []
    # A full piece from any rank means that more may follow.
    while not rounds or any(len(piece or b"") == _PIECE_BYTES for piece in rounds[-1]):
        start = len(rounds) * _PIECE_BYTES
        rounds.append(trainers.all_gather(data[start : start + _PIECE_BYTES], None))
    by_rank: list[Any] = list(zip(*rounds, strict=True))
    return [b"".join(pieces) for pieces in by_rank if None not in pieces]


def _gather_over_torch(group: "dist.ProcessGroup | None", data: bytes) -> list[bytes]:
    gathered = [b""] * dist.get_world_size(group)
    dist.all_gather_object(gathered, data, group)
    return gathered


def torch_ranks(group: "dist.ProcessGroup | None") -> Gather | None:
    """None unless torch.distributed has several ranks."""
    return partial(_gather_over_torch, group) if (torch_world_size(group) or 1) > 1 else None


def sync_ranks(communicator: Communicator) -> Gather | None:
    """None unless the communicator has several ranks that step together, with one thread each."""
    in_step = communicator.mode == "sync" and communicator._options.threads == 1
    if in_step and has_several_ranks(communicator):
        return partial(gather_over_communicator, communicator)
    return None


def change_once(store: Any, what: str, change: Callable[[], object]) -> None:
    """Runs `change`. On a communicator every rank calls this, and the first runs it for all.

    No rank trains meanwhile, and all get the error if it fails. `what` names the change.
    """
    if not has_several_ranks(store):
        change()
        return
    trainers = store._communicator.trainers()
    if store.mode != "sync":
        store.flush()
    advice = f"every rank must {what} at the same point, since the ranks share the store"
    try:
        arrived = trainers.all_gather(what.encode(), None)
    except Error as error:
        raise type(error)(f"{advice}: {error}") from None
    present = [rank for rank, data in enumerate(arrived) if data is not None]
    if any(arrived[rank] != what.encode() for rank in present):
        raise Error(advice)

    outcome = b"it was interrupted"
    try:
        if store.rank == present[0]:
            change()
        outcome = b""
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}".encode(errors="backslashreplace")
        raise
    finally:
        # The change may take long. A long timeout does not hide the first rank's death.
        failure = trainers.all_gather(outcome, LONGEST_TIMEOUT)[present[0]]
    if failure != b"":
        cause = "it left" if failure is None else failure.decode()
        # The same class on every rank, so that all take the same branch of a `try`.
        kind = getattr(_errors, cause.partition(":")[0], Error)
        raise kind(f"rank {present[0]} failed to {what}: {cause}")
    if store.mode == "geo":
        store.flush()  # Brings the changed rows into the local copy.
