"""Collectives, which share small values among a group's members. Nothing is pickled."""

import io
import json
import os
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from sparsekv import _native
from sparsekv._arrays import as_array, as_number, as_text, choose
from sparsekv._errors import ArgumentError, ArgumentTypeError
from sparsekv._store_base import StoreBase

Reduction: TypeAlias = Literal["sum", "min", "max"]

# The longest timeout that the C++ library accepts, in seconds.
LONGEST_TIMEOUT = 23 * 3600

_T = TypeVar("_T")
# The first byte of an encoded value says which kind it is.
_JSON, _ARRAY, _BYTES = b"j", b"a", b"b"


def _encode(value: Any) -> bytes:
    if isinstance(value, bytes):
        return _BYTES + value
    buffer = io.BytesIO()
    try:
        if not hasattr(value, "__array__"):
            return _JSON + json.dumps(value).encode()
        np.save(buffer, as_array(value, "the value"), allow_pickle=False)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"a value must be an array, bytes or JSON: {error}") from None
    return _ARRAY + buffer.getvalue()


def _decode(data: bytes | None) -> Any:
    if not data:
        return None
    kind, body = data[:1], data[1:]
    if kind == _ARRAY:
        return np.load(io.BytesIO(body), allow_pickle=False)[()]
    return json.loads(body) if kind == _JSON else body


def join_group(
    store: StoreBase, name: str, job: str | None, rank: int, size: int, timeout: float
) -> _native.Group:
    """Joins the named group. If `store` is a communicator, its group of trainers is unaffected."""
    given = os.environ.get("SPARSEKV_JOB", "") if job is None else as_text(job, "job")
    return _native.Group(store._innermost._native, name, given, rank, size, timeout)


def file_shard(files: Iterable[_T], index: int, count: int) -> list[_T]:
    """Returns share `index` of `count` contiguous shares. The first shares take the remainder."""
    if isinstance(files, str | bytes):
        raise ArgumentTypeError("files must be a list of names, not one")
    every = list(files)
    each, extra = divmod(len(every), count)
    return every[index * each + min(index, extra) :][: each + (index < extra)]


def as_timeout(timeout: float | None) -> float | None:
    return None if timeout is None else as_number(timeout, "timeout")


def all_gather(group: _native.Group, value: Any, timeout: float | None) -> list[Any]:
    """Returns each member's value in rank order, with None for a member that has left."""
    return [_decode(data) for data in group.all_gather(_encode(value), as_timeout(timeout))]


def all_reduce(group: _native.Group, value: Any, mode: Reduction, timeout: float | None) -> Any:
    """Combines the members' arrays in rank order, so that every member gets the same bits."""
    reduction = choose(mode, "mode", _native.Reduction.__members__)
    own = as_array(value, "the value")
    if own.dtype.kind not in "fiub":
        raise ArgumentTypeError(f"the value must be numbers, not {own.dtype}")
    if mode == "sum" and own.dtype.kind != "f" and own.itemsize < 8:
        own = own.astype(np.int64)
    arrays = [each for each in all_gather(group, own, timeout) if each is not None]
    if any(np.shape(each) != own.shape for each in arrays):
        raise ArgumentError(f"the members' shapes differ: {[np.shape(each) for each in arrays]}")
    dtype = np.result_type(*arrays)
    # The native module reduces only 64-bit numbers.
    widest = {"f": np.float64, "u": np.uint64}.get(dtype.kind, np.int64)
    reduced = _native.reduce([np.ravel(each).astype(widest) for each in arrays], reduction)
    return reduced.astype(dtype).reshape(own.shape)[()]
