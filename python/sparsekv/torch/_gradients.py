"""Holds a variable's gradients from the backward pass until the step."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from sparsekv import _native
from sparsekv._arrays import Floats, Keys
from sparsekv._errors import ArgumentError, FullError
from sparsekv._rows import WEIGHTS
from sparsekv._variables import SparseVariable
from sparsekv.torch._cached_rows import CachedRows

# Flat keys, and the columns of their push.
Part: TypeAlias = tuple[Keys, dict[str, NDArray[Any]]]

# Enough for an optimizer that is made after the first backward pass.
_LOOKUPS_WITHOUT_OPTIMIZER = 8
_LOOKUPS_BEFORE_MERGING = 64
_LOOKUPS_BEFORE_WARNING = 10_000
_MAX_PUSH_BYTES = 3 << 29


class _MergedGradient(torch.Tensor):
    """Shows the optimizer GradScaler's check for overflow, as DTensor does for sharded ones."""

    owner: weakref.ref[Gradients]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        checks_overflow = func is torch._amp_foreach_non_finite_check_and_unscale_
        if checks_overflow and torch.cuda.is_initialized():
            # GradScaler copies its scale to the CPU without waiting.
            torch.cuda.synchronize()
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if checks_overflow:
            owner = next(grad for grad in args[0] if isinstance(grad, cls)).owner()
            if owner is not None and (optimizer := owner.optimizer()) is not None:
                optimizer._agree_on_overflow(args[1])
        return result


class _Handle(torch.Tensor):
    """Stands for a variable in a parameter group. Clipping and unscaling change its `grad`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    gradients: Gradients

    @property
    def grad(self) -> torch.Tensor | None:
        return self.gradients.resolve().merged()

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if value is None:
            self.gradients.resolve().clear()
        elif value is not self.grad:
            raise ArgumentError("a stored variable's gradient can only be changed in place")


class Gradients:
    """Of one variable, for one module or for all that an optimizer has joined. Thread-safe."""

    def __init__(self, variable: SparseVariable) -> None:
        self.variable = variable
        # Lookups take it as an input, so that autograd calls their backward.
        self.anchor = torch.empty(0, device="cpu", requires_grad=True)
        self.cached: CachedRows | None = None  # During a PassCache's pass.
        self._optimizers: list[weakref.ref[Any]] = []
        self._joined: Gradients | None = None
        self._lock = threading.Lock()
        self._parts: list[Part] = []
        self._merged: _MergedGradient | None = None  # Shares the memory of the only part.
        self._lookups = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Gradients, (self.variable,)

    def resolve(self) -> Gradients:
        return self if self._joined is None else self._joined.resolve()

    def join(self, other: Gradients) -> None:
        """From now on `other` holds these gradients too."""
        if other is not self:
            self._joined = other
            if (taken := self.take()) is not None:
                other.add(taken)

    def claim(self, optimizer: Any) -> None:
        self._optimizers = [*(ref for ref in self._optimizers if ref()), weakref.ref(optimizer)]

    def optimizer(self) -> Any:
        """The newest SparseOptimizer of the variable that is alive, or None."""
        return next(filter(None, (ref() for ref in reversed(self._optimizers))), None)

    def new_handle(self) -> torch.Tensor:
        handle = torch.empty(0, device="cpu").as_subclass(_Handle)
        handle.gradients = self
        return handle

    def add(self, part: Part) -> None:
        """Takes over the arrays."""
        with self._lock:
            self._lookups += 1
            lookups = self._lookups
            unwanted = lookups > _LOOKUPS_WITHOUT_OPTIMIZER and self.optimizer() is None
            self._parts = [] if unwanted else [*self._parts, part]
            self._merged = None
            if len(self._parts) >= _LOOKUPS_BEFORE_MERGING:
                self._merge()
        name = self.variable.name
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

    def merged(self) -> torch.Tensor:
        """Each key's summed gradient. Never empty, since every rank must check for overflow."""
        if self.cached is not None and (gradient := self.cached.gradient()) is not None:
            return self._watched(gradient._values())
        with self._lock:
            if self._merged is None:
                rows = self._merge() if self._parts else None
                tensor = torch.from_numpy(
                    np.zeros(1, np.float32) if rows is None or not rows.size else rows
                )
                self._merged = self._watched(tensor)
            return self._merged

    def _watched(self, tensor: torch.Tensor) -> _MergedGradient:
        watched = tensor.as_subclass(_MergedGradient)
        watched.owner = weakref.ref(self)
        return watched

    def take(self) -> Part | None:
        """Returns the gradients, if there was a lookup, and forgets them."""
        with self._lock:
            if len(self._parts) > 1:
                self._merge()
            taken = self._parts[0] if self._parts else None
            self._reset()
            return taken

    def clear(self) -> None:
        if self.cached is not None:
            self.cached.weights.grad = None
        with self._lock:
            self._reset()

    def _reset(self) -> None:
        self._parts, self._merged, self._lookups = [], None, 0

    def _merge(self) -> Floats:
        dim = self._parts[0][1][WEIGHTS].shape[1]
        parts = [(keys, list(columns.items())) for keys, columns in self._parts]
        keys, columns = _native.sum_repeats(parts, dim)
        if keys.nbytes + sum(column.nbytes for column in columns.values()) > _MAX_PUSH_BYTES:
            self._reset()
            raise FullError(
                f'variable "{self.variable.name}" has more gradients than one push can hold;'
                " call SparseOptimizer.step() more often"
            )
        rows = columns[WEIGHTS] = columns[WEIGHTS].reshape(-1, dim)
        self._parts = [(keys, columns)]
        return rows
