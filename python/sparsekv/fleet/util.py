"""Collectives for control values, and helpers for a job's trainers.

`comm_world` is "worker", "server" or "all", and its members make the same calls in the same order.
A member that has stopped is left out. `timeout` replaces that of fleet.init for one call.
"""

from collections.abc import Iterable
from typing import Any, Literal, TypeAlias, TypeVar

from sparsekv import _collectives, _native
from sparsekv._arrays import choose
from sparsekv.fleet import _process

__all__ = ["all_gather", "all_reduce", "barrier", "get_file_shard", "print_on_rank"]

_World: TypeAlias = Literal["worker", "server", "all"]
_T = TypeVar("_T")


def _members(world: _World) -> _native.Group:
    return _process.get_fleet().members(choose(world, "comm_world", _native.World.__members__))


def barrier(comm_world: _World = "worker", *, timeout: float | None = None) -> None:
    """Waits for every member."""
    _members(comm_world).all_gather(b"", _collectives.as_timeout(timeout))


def all_reduce(
    input: Any,
    mode: _collectives.Reduction = "sum",
    comm_world: _World = "worker",
    *,
    timeout: float | None = None,
) -> Any:
    """Returns the elementwise "sum", "min" or "max" of the members' numbers or arrays."""
    return _collectives.all_reduce(_members(comm_world), input, mode, timeout)


def all_gather(
    input: Any, comm_world: _World = "worker", *, timeout: float | None = None
) -> list[Any]:
    """Returns each member's array, bytes or JSON value, in rank order, with workers first."""
    return _collectives.all_gather(_members(comm_world), input, timeout)


def get_file_shard(files: Iterable[_T]) -> list[_T]:
    """Returns this trainer's contiguous share. The first trainers get any that are left over."""
    role = _process.get_role()
    return [] if role.is_server else _collectives.file_shard(files, role.index, role.workers)


def print_on_rank(message: object, rank_id: int = 0) -> None:
    """Prints on that trainer only."""
    role = _process.get_role()
    if not role.is_server and role.index == rank_id:
        print(message, flush=True)
