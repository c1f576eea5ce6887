"""Holds a table's gradients from the backward pass until the step."""

from __future__ import annotations

import threading
import warnings
import weakref
from types import FrameType
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from sparsekv import _native
from sparsekv._arrays import Keys
from sparsekv._errors import ArgumentError, FullError
from sparsekv._rows import WEIGHTS
from sparsekv._variables import SparseVariable
from sparsekv.torch._cached_rows import CachedRows
from sparsekv.torch._ranks import Gather, has_several_ranks
from sparsekv.torch._row_gradient import RowGradient

# The contents of a push: flat keys, and their gradients and tallies by column.
Push: TypeAlias = tuple[Keys, dict[str, NDArray[Any]]]

# With no optimizer, gradients are dropped after this many lookups. The first few are kept for an
# optimizer that is created after the first backward pass.
_LOOKUPS_WITHOUT_OPTIMIZER = 8
_DISCARDS_BEFORE_WARNING = 8
_LOOKUPS_BEFORE_MERGING = 64
_LOOKUPS_BEFORE_WARNING = 10_000
_MAX_PUSH_BYTES = 3 << 29


def _as_arrays(push: Push | _native.PlannedPush) -> Push:
    if isinstance(push, tuple):
        return push
    keys, columns = push.arrays()
    return keys, columns | {WEIGHTS: columns[WEIGHTS].reshape(-1, push.dim)}


def _summed(pushes: list[Push]) -> Push:
    dim = pushes[0][1][WEIGHTS].shape[1]
    keys, columns = _native.sum_repeats([(k, list(c.items())) for k, c in pushes], dim)
    columns[WEIGHTS] = columns[WEIGHTS].reshape(-1, dim)
    return keys, columns


class Gradients:
    """The gradients of one table since the last step. Lookups may add to it from any thread."""

    def __init__(self, variable: SparseVariable, size: int | None) -> None:
        self.variable, self._size = variable, size
        self.cached: CachedRows | None = None  # Set during a PassCache's pass.
        self._optimizers: list[weakref.ref[Any]] = []
        self._lock = threading.Lock()  # Guards _pushes, _shown and _lookups.
        self._pushes: list[Any] = []  # Each is a Push or a PlannedPush, until they are merged.
        self._shown: RowGradient | None = None  # A view of _pushes, once they are summed into one.
        self._lookups = 0
        self._discards: int | None = 0  # None once there has been a step.
        # The latest call that clips gradients, and the operations that it has done on these.
        self._clipping: tuple[FrameType, set[str]] | None = None

    def claim(self, optimizer: Any) -> None:
        self._optimizers = [*(ref for ref in self._optimizers if ref()), weakref.ref(optimizer)]

    def optimizer(self) -> Any:
        """The newest SparseOptimizer of the table that is alive, or None."""
        return next(filter(None, (ref() for ref in reversed(self._optimizers))), None)

    def any(self) -> bool:
        """Whether there are gradients that no step has used."""
        cached = self.cached is not None and self.cached.weights.grad is not None
        return cached or self._lookups > 0

    def add(self, push: Push | _native.PlannedPush) -> None:
        """Records a lookup's gradients. It keeps the arrays, so the caller must not change them."""
        with self._lock:
            self._lookups += 1
            lookups = self._lookups
            unwanted = lookups > _LOOKUPS_WITHOUT_OPTIMIZER and self.optimizer() is None
            self._pushes = [] if unwanted else [*self._pushes, push]
            self._shown = None
            if len(self._pushes) >= _LOOKUPS_BEFORE_MERGING:
                self._merge()
        name = self.variable._name
        if unwanted and lookups == _LOOKUPS_WITHOUT_OPTIMIZER + 1:
            warnings.warn(
                f'variable "{name}" is not being trained, and its gradients are dropped: step a'
                " sparsekv.torch.SparseOptimizer(model), or pass freeze=True",
                stacklevel=1,
            )
        elif lookups == _LOOKUPS_BEFORE_WARNING and not unwanted:
            warnings.warn(
                f'variable "{name}" has had {lookups} lookups and no SparseOptimizer.step()',
                stacklevel=1,
            )

    def take(self) -> Push | _native.PlannedPush | None:
        """Returns the gradients for a step, if there was a lookup, and forgets them."""
        with self._lock:
            if len(self._pushes) > 1:
                self._merge()
            taken = self._pushes[0] if self._pushes else None
            self._discards = None
            self._reset()
            return taken

    def clear(self, by_user: bool = True) -> None:
        """Drops the gradients."""
        if self._lookups == 0 and self._shown is None and self.cached is None and not self._pushes:
            self._clipping = None
            return
        if by_user and self.any() and self._discards is not None and self.optimizer() is not None:
            self._discards += 1
            if self._discards == _DISCARDS_BEFORE_WARNING:
                warnings.warn(
                    f'variable "{self.variable.name}" is not being trained: its gradients have'
                    f" been zeroed {self._discards} times, and its SparseOptimizer has never"
                    " stepped. Call its step() after each backward pass",
                    stacklevel=1,
                )
        if self.cached is not None:
            self.cached.weights.grad = None
        with self._lock:
            self._reset()

    def _reset(self) -> None:
        self._pushes, self._shown, self._lookups, self._clipping = [], None, 0, None

    def _merge(self) -> None:
        keys, columns = _summed([_as_arrays(push) for push in self._pushes])
        if keys.nbytes + sum(column.nbytes for column in columns.values()) > _MAX_PUSH_BYTES:
            self._reset()
            raise FullError(
                f'variable "{self.variable.name}" has more gradients than one push can hold;'
                " call SparseOptimizer.step() more often"
            )
        self._pushes = [(keys, columns)]

    def shown(self) -> RowGradient:
        """Returns each key's summed gradient, or one zero if there is none."""
        if self.cached is not None and (gradient := self.cached.gradient()) is not None:
            return RowGradient.of(gradient._values(), self, order=gradient)
        with self._lock:
            if self._shown is None:
                if self._pushes:
                    self._merge()
                rows = self._pushes[0][1][WEIGHTS] if self._pushes else np.empty(0)
                rows = rows if rows.size else np.zeros(1, np.float32)
                self._shown = RowGradient.of(torch.from_numpy(rows), self, order=object())
            return self._shown

    def _by_key(self) -> Push:
        """Returns the distinct keys, and their summed gradients."""
        if self.cached is not None and (push := self.cached.gradient_by_key()) is not None:
            return push[0], {WEIGHTS: push[1]}
        self.shown()
        if self._pushes:
            return _as_arrays(self._pushes[0])
        return np.empty(0, np.int64), {WEIGHTS: np.empty((0, self.variable.dim), np.float32)}

    def to_matrix(self) -> torch.Tensor:
        keys, columns = self._by_key()
        if self._size is None or ((keys < 0) | (keys >= self._size)).any():
            raise ArgumentError(
                f'variable "{self.variable.name}": to_dense() needs num_embeddings, and keys'
                " below it"
            )
        matrix = np.zeros((self._size, columns[WEIGHTS].shape[1]), np.float32)
        matrix[keys] = columns[WEIGHTS]
        return torch.from_numpy(matrix)

    def _ranks(self) -> Gather | None:
        gather: Gather | None = (optimizer := self.optimizer()) and optimizer._ranks()
        return gather

    def _mean_over(self, ranks: Gather) -> Push:
        """Returns the mean of the ranks' gradients, which has the same bits on each."""
        keys, columns = self._by_key()
        dim = columns[WEIGHTS].shape[1]
        pushes: list[Push] = []
        for data in ranks(keys.tobytes() + columns[WEIGHTS].tobytes()):
            count = len(data) // (8 + 4 * dim)
            rows = np.frombuffer(data, np.float32, offset=8 * count).reshape(count, dim)
            pushes.append((np.frombuffer(data, np.int64, count), {WEIGHTS: rows}))
        keys, columns = _summed(pushes)
        return keys, {WEIGHTS: columns[WEIGHTS] / np.float32(len(pushes))}

    def _replace_with(self, mean: Push) -> None:
        """Takes the mean in place of this rank's gradients, and keeps this rank's own tallies."""
        keys, own = self._by_key()
        if not mean[0].size:
            return
        no_tallies = {name: np.zeros(mean[0].size) for name in ("count", "show", "click")}
        if not self.variable.spec.accessor:
            no_tallies = {"count": no_tallies["count"]}
        with self._lock:
            without_gradients = keys, own | {WEIGHTS: np.zeros_like(own[WEIGHTS])}
            self._pushes, self._shown = [(mean[0], mean[1] | no_tallies), without_gradients], None

    def for_clipping(self, call: FrameType, operation: str) -> torch.Tensor:
        """Returns the tensor that one operation of a clipping call should act on.

        A call may name a table twice, as [*model.parameters(), *sparse.parameters()] does. The
        second time, it gets a zero. With several ranks, clipping goes by their mean, as under DDP.
        """
        if self._clipping is None or self._clipping[0] is not call:
            self._clipping = call, set()
        if operation in self._clipping[1]:
            return torch.zeros(1, device="cpu")
        self._clipping[1].add(operation)
        if (ranks := self._ranks()) is not None:
            if "norm" in operation:
                mean = self._mean_over(ranks)[1][WEIGHTS]
                return torch.from_numpy(mean) if mean.size else torch.zeros(1, device="cpu")
            if "clamp" in operation and has_several_ranks(self.variable.store):
                self._replace_with(self._mean_over(ranks))
        return self.shown()

    def check_is_same_on_all_ranks(self) -> None:
        if self._ranks() is not None:
            raise ArgumentError(
                f'variable "{self.variable.name}": its gradient is only this rank\'s until the'
                " step, so what is computed from it would differ between ranks. On every rank, call"
                " clip_grad_norm_ or get_total_norm of torch.nn.utils, which use the ranks' mean"
            )

    def agree_on_overflow(self, found: torch.Tensor) -> None:
        if (optimizer := self.optimizer()) is not None:
            optimizer._agree_on_overflow(found)
