"""Lets separate modules share one round trip to the servers.

A module's call returns at once, with a tensor whose values are not there yet. The first use of any
such tensor pulls the rows of all that wait. So does the thread's next call to any store, which
keeps the lookups in order with its pushes and loads.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from sparsekv import _native
from sparsekv._arrays import Floats
from sparsekv._communicator import Communicator
from sparsekv._store_base import StoreBase
from sparsekv.torch._batch import Batch
from sparsekv.torch._lookup import Lookup
from sparsekv.torch._opaque import name_of
from sparsekv.torch._table import tables_by_number

# Past either limit, the lookups that wait are pulled.
_MAX_LOOKUPS = 1024
_MAX_BYTES = 64 << 20

_ANSWERED_WITHOUT_VALUES = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "is_cuda"}
    | {"requires_grad", "grad_fn", "is_floating_point"}
)
# On a contiguous tensor, these give a contiguous view.
_VIEWS = frozenset({"view", "reshape", "flatten", "squeeze", "unsqueeze"})
_CHANGE_AUTOGRAD_STATE = frozenset({"requires_grad_", "detach_", "__set__"})


def _is_inside_autograd_function() -> bool:
    """Its forward must not return a Pending, since autograd would join that to the graph alone."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


class WaitingBatch(Batch):
    """One thread adds lookups to it, and any thread may use their outputs."""

    def __init__(self, store: StoreBase) -> None:
        super().__init__([])
        self.store = store
        self.bytes = 0
        # Held while a lookup is added, and during the pull, whose calls come back here.
        self.lock = threading.RLock()
        self.is_open = True
        self._has_rows = False
        self._failure: BaseException | None = None

    def close(self) -> None:
        """Pulls the rows, once. An error is kept for whoever uses an output."""
        with self.lock:
            if not self.is_open:
                return
            self.is_open = False
            try:
                self.pull()
                self._has_rows = True
            except BaseException as error:
                self._failure = error
                if not isinstance(error, Exception):
                    raise
            self.forget_outputs()

    def finish(self) -> None:
        if self._has_rows:
            return
        # Otherwise the pull would close this thread's own batch while it holds this one's lock, and
        # another thread may do the reverse.
        _close_waiting()
        self.close()
        if self._failure is not None:
            raise self._failure

    def record(self, grads: Mapping[int, Floats]) -> None:
        self.finish()
        super().record(grads)

    def pending(self, output: torch.Tensor, handle: torch.Tensor) -> "Pending":
        """`handle` has the output's memory in a storage of its own, which will refuse access."""
        view = output.view_as(output)
        view.data = handle
        torch._C._set_throw_on_mutable_data_ptr(view)
        pending = view.as_subclass(Pending)
        pending.plain, pending.batch = output, self
        return pending


class Pending(torch.Tensor):
    """A view of a lookup's output. Every operation pulls the rows, and then runs on that output.

    __torch_function__ sees the calls from Python, and __torch_dispatch__ those from C++. The view
    has a place in autograd's graph of its own, since an autograd.Function passes through neither.
    """

    plain: torch.Tensor
    batch: WaitingBatch

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = name_of(func), args[0] if args else None
        if type(first) is Pending and first.batch.is_open and not kwargs:
            if name in _ANSWERED_WITHOUT_VALUES:
                return func(first.plain, *_ready(args[1:]))
            if name in _VIEWS and not _is_inside_autograd_function():
                view = func(first.plain, *_ready(args[1:]))
                if view is first.plain:
                    return first
                return first.batch.pending(view, torch.from_numpy(view.numpy(force=True)))
        result = func(*_ready(args), **_ready(kwargs or {}))
        if type(first) is not Pending or name not in _CHANGE_AUTOGRAD_STATE:
            return result
        # The view cannot follow such a change, so its Python object becomes the output itself.
        plain = first.plain
        del first.plain, first.batch
        torch._C._swap_tensor_impl(first, plain)
        first.__class__, plain.__class__ = torch.Tensor, Pending  # type: ignore[assignment]
        return first if result is plain else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*_ready(args), **_ready(kwargs or {}))


def _ready(value: Any) -> Any:
    """Returns the value with each Pending in it replaced by its output."""
    if type(value) is Pending:
        value.batch.finish()
        return value.plain
    if isinstance(value, list | tuple) and type(value) is not torch.Size:
        items = [_ready(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return {k: _ready(v) for k, v in value.items()} if isinstance(value, dict) else value


class _ThisThread(threading.local):
    batch: WaitingBatch | None = None


_this_thread = _ThisThread()


def _close_waiting() -> None:
    batch, _this_thread.batch = _this_thread.batch, None
    if batch is not None:
        batch.close()


def can_defer(lookup: Lookup) -> bool:
    """Whether the lookup may wait, and has a round trip that another table's could share."""
    store = lookup.request.table.variable._store._innermost
    # Only a fleet's communicator is its own innermost store, and a fleet has servers.
    is_remote = store._is_on_servers or isinstance(store, Communicator)
    if not is_remote or len(tables_by_number) < 2 or _is_inside_autograd_function():
        return False
    return lookup.bags is None or not lookup.needs_rows


def defer(lookup: Lookup, output_at: Callable[[Batch, int], torch.Tensor]) -> Pending:
    """Adds the lookup to this thread's batch. `output_at` gives the output for its place there."""
    variable = lookup.request.table.variable
    result = lookup.new_result(variable._store._rows.describe(variable._name).spec.dim)
    # PyTorch does not refuse an extension's const pointer, which must not find plausible rows.
    result.fill(np.nan)
    while True:
        batch = _this_thread.batch = _this_thread.batch or WaitingBatch(variable._store)
        with batch.lock:
            has_room = len(batch.lookups) < _MAX_LOOKUPS and batch.bytes < _MAX_BYTES
            if batch.is_open and batch.store is variable._store and has_room:
                place = len(batch.lookups)
                batch.lookups.append(lookup)
                batch.results[place] = result
                batch.bytes += result.nbytes + lookup.keys.nbytes
                _native.call_before_next_use(_close_waiting)
                return batch.pending(output_at(batch, place), lookup.output(result))
        _close_waiting()
