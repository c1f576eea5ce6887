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

# The contents of a push: flat keys, and their gradients and tallies by column.
Push: TypeAlias = tuple[Keys, dict[str, NDArray[Any]]]

# With no optimizer, gradients are dropped after this many lookups. The first few are kept for an
# optimizer that is created after the first backward pass.
_LOOKUPS_WITHOUT_OPTIMIZER = 8
_LOOKUPS_BEFORE_MERGING = 64
_LOOKUPS_BEFORE_WARNING = 10_000
_MAX_PUSH_BYTES = 3 << 29


class _MergedGradient(torch.Tensor):
    """A gradient that tells its optimizer when GradScaler checks it for overflow.

    The ranks can then agree to skip the step. DTensor does the same for sharded gradients.
    """

    owner: weakref.ref[Gradients]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        checks_overflow = func is torch._amp_foreach_non_finite_check_and_unscale_
        if checks_overflow and torch.cuda.is_initialized():
            # GradScaler copies its scale to the CPU without waiting for the copy to finish.
            torch.cuda.synchronize()
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if checks_overflow:
            owner = next(grad for grad in args[0] if isinstance(grad, cls)).owner()
            if owner is not None and (optimizer := owner.optimizer()) is not None:
                optimizer._agree_on_overflow(args[1])
        return result


class _Handle(torch.Tensor):
    """A variable's stand-in in a parameter group. Clipping and unscaling change its `grad`."""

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
    """The gradients of one variable since the last step. Thread-safe.

    Each module starts with its own. An optimizer joins those of the modules that share a variable.
    """

    def __init__(self, variable: SparseVariable) -> None:
        self.variable = variable
        # A dummy input of every lookup. Without it, autograd would not call the lookup's backward.
        self.anchor = torch.empty(0, device="cpu", requires_grad=True)
        self.cached: CachedRows | None = None  # Set during a PassCache's pass.
        self._optimizers: list[weakref.ref[Any]] = []
        self._joined: Gradients | None = None
        self._lock = threading.Lock()  # Guards _pushes, _merged and _lookups.
        self._pushes: list[Push] = []
        # A view of the summed gradients, so that clipping it changes what is pushed.
        self._merged: _MergedGradient | None = None
        self._lookups = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Gradients, (self.variable,)

    def resolve(self) -> Gradients:
        """Returns the object that holds these gradients, which differs from this one after join."""
        return self if self._joined is None else self._joined.resolve()

    def join(self, other: Gradients) -> None:
        """Moves these gradients to `other`, which also gets all later ones."""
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

    def add(self, push: Push) -> None:
        """Records a lookup's gradients. It keeps the arrays, so the caller must not change them."""
        with self._lock:
            self._lookups += 1
            lookups = self._lookups
            unwanted = lookups > _LOOKUPS_WITHOUT_OPTIMIZER and self.optimizer() is None
            self._pushes = [] if unwanted else [*self._pushes, push]
            self._merged = None
            if len(self._pushes) >= _LOOKUPS_BEFORE_MERGING:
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
        """Returns each key's summed gradient.

        With no gradients it returns one zero, so that GradScaler checks for overflow on every rank.
        """
        if self.cached is not None and (gradient := self.cached.gradient()) is not None:
            return self._watched(gradient._values())
        with self._lock:
            if self._merged is None:
                rows = self._merge() if self._pushes else None
                tensor = torch.from_numpy(
                    np.zeros(1, np.float32) if rows is None or not rows.size else rows
                )
                self._merged = self._watched(tensor)
            return self._merged

    def _watched(self, tensor: torch.Tensor) -> _MergedGradient:
        watched = tensor.as_subclass(_MergedGradient)
        watched.owner = weakref.ref(self)
        return watched

    def take(self) -> Push | None:
        """Returns the gradients, if there was a lookup, and forgets them."""
        with self._lock:
            if len(self._pushes) > 1:
                self._merge()
            taken = self._pushes[0] if self._pushes else None
            self._reset()
            return taken

    def clear(self) -> None:
        if self.cached is not None:
            self.cached.weights.grad = None
        with self._lock:
            self._reset()

    def _reset(self) -> None:
        self._pushes, self._merged, self._lookups = [], None, 0

    def _merge(self) -> Floats:
        dim = self._pushes[0][1][WEIGHTS].shape[1]
        pushes = [(keys, list(columns.items())) for keys, columns in self._pushes]
        keys, columns = _native.sum_repeats(pushes, dim)
        if keys.nbytes + sum(column.nbytes for column in columns.values()) > _MAX_PUSH_BYTES:
            self._reset()
            raise FullError(
                f'variable "{self.variable.name}" has more gradients than one push can hold;'
                " call SparseOptimizer.step() more often"
            )
        rows = columns[WEIGHTS] = columns[WEIGHTS].reshape(-1, dim)
        self._pushes = [(keys, columns)]
        return rows
