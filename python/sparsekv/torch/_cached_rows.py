"""One pass's rows of a variable, held on a device and trained there with the same optimizer."""

import math
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from sparsekv import _caches
from sparsekv._arrays import Floats, Keys, as_keys
from sparsekv._errors import ArgumentError
from sparsekv._native import WriteKind
from sparsekv._optimizers import SGD, Adagrad, Adam, AdamW, RowwiseAdagrad
from sparsekv._rows import WEIGHTS, Write, type_of
from sparsekv._variables import SparseVariable
from sparsekv.torch._bags import BagArguments

_PIECE_BYTES = 64 << 20
_STEPS_PER_WRITE = 1000


def check_cacheable(variable: SparseVariable) -> None:
    spec = variable.spec
    if type(spec.optimizer) not in (SGD, Adagrad, RowwiseAdagrad, Adam, AdamW):
        lacking = type(spec.optimizer).__name__
    elif spec.admission or spec.accessor:
        lacking = type(spec.admission or spec.accessor).__name__
    elif spec.dtype == "int8":
        lacking = "int8 rows, which cannot be trained"
    else:
        return
    raise ArgumentError(f'variable "{variable.name}": a pass cache cannot reproduce {lacking}')


def _direction(
    rule: Any, step: int, g: torch.Tensor, state: dict[str, torch.Tensor]
) -> torch.Tensor:
    """Returns the update to subtract from the weights, before it is multiplied by the rate.

    It changes `state` in place. The formulas must match the store's kernels in accessor/.
    """
    if isinstance(rule, SGD):
        if not rule.momentum:
            return g
        gain = 1 if step == 1 else 1 - rule.dampening
        buffer = state["momentum_buffer"].mul_(rule.momentum).add_(g, alpha=gain)
        return g + rule.momentum * buffer if rule.nesterov else buffer
    if isinstance(rule, Adagrad | RowwiseAdagrad):
        squares = g * g if isinstance(rule, Adagrad) else (g * g).mean(1, keepdim=True)
        root = state["sum"].add_(squares).sqrt() + rule.eps
        return torch.where(root == 0, 0, g / root) / (1 + (step - 1) * rule.lr_decay)
    first, second = rule.betas
    mean = state["exp_avg"].lerp_(g, 1 - first) / (1 - first**step)
    bias = math.sqrt(1 - second**step)
    squares = (g * g).clamp_(max=torch.finfo(g.dtype).max)
    root = state["exp_avg_sq"].lerp_(squares, 1 - second).sqrt() / bias
    root += rule.eps if isinstance(rule, AdamW) else rule.eps / bias
    return torch.where(root == 0, 0, mean / root)


def _finite_or(new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    """The store's rule for overflow: a value that would not be finite stays as it was."""
    return torch.where(new.isfinite(), new, old)


class _Piece(NamedTuple):
    """One write of a write-back, and what the store holds once it is applied."""

    sequence: int
    writes: list[Write]
    places: Keys  # Positions in CachedRows.keys.
    weights: Floats  # The trained weights at those positions.
    step: int


class CachedRows:
    """A copy of some of a variable's rows, with their optimizer state.

    One thread at a time may train the rows. Any thread may save or load the variable meanwhile.
    """

    def __init__(self, variable: SparseVariable, keys: Keys, device: torch.device) -> None:
        """Fetches the rows of `keys`, which are sorted and distinct."""
        check_cacheable(variable)
        self.store, self.name = variable._store, variable.name
        stats = self.store._rows.fetch(self.name)
        self.variable, self.keys, self._spec = variable, keys, stats.spec
        self._columns = stats.columns
        self._keys = torch.from_numpy(keys).to(device)
        self._state = {
            name: torch.empty(keys.size, width, dtype=torch.float32, device=device)
            for name, width in stats.columns.items()
            if type_of(name) is np.float32
        }
        self._rows_per_piece = _PIECE_BYTES // (8 + 4 * sum(stats.columns.values())) + 1
        self.weights = self._state.pop(WEIGHTS).requires_grad_()
        # The weights as last fetched or written back. A write-back sends the difference from them.
        self._fetched = np.empty(self.weights.shape, np.float32)
        # Which keys have no row in the store, and have not been trained here.
        self._absent = torch.empty(keys.size, dtype=torch.bool, device=device)
        self._changed = torch.zeros_like(self._absent)  # Trained since the last write-back.
        self.written = np.zeros(keys.size, bool)  # Written back at least once.
        self._written_step = self._step = 0
        # The store applies each of this writer's numbered pieces once, however often it is sent.
        self._writer, self._last_sequence = secrets.randbits(63) + 1, 0
        self._unconfirmed: _Piece | None = None  # Its write was cut short, or has not returned.
        self._stale = False  # A load has replaced the store's rows since they were fetched.
        # Guards the rows, their changes and the step counts. It is reentrant, since a signal
        # handler may save the store while this thread holds it.
        self.lock = threading.RLock()
        _caches.register(self)
        self._fetch(np.arange(keys.size))

    @property
    def unwritten_steps(self) -> int:
        return self._step - self._written_step

    @contextmanager
    def _device_is_idle(self) -> Iterator[None]:
        """Lets the device finish its work, before the block and after it.

        The lock alone does not order the work of threads that use different CUDA streams.
        """
        device = self._keys.device
        torch.get_device_module(device).synchronize(device)
        try:
            yield
        finally:
            torch.get_device_module(device).synchronize(device)

    def begin(self, changed_since: Keys) -> None:
        """Starts the pass, fetching again the rows of `changed_since`.

        The previous pass wrote those rows back after this cache had fetched them.
        """
        with self.lock, self._device_is_idle():
            if self._stale:
                self._catch_up()
                return
            stats = self.store._rows.fetch(self.name)
            if stats.spec != self._spec:
                raise ArgumentError(f'variable "{stats.name}" changed its spec between passes')
            self._written_step = self._step = stats.steps
            self._fetch(np.flatnonzero(np.isin(self.keys, changed_since, assume_unique=True)))

    def invalidate(self) -> None:
        """Forgets any changes, and fetches the rows again before their next use."""
        with self.lock, self._device_is_idle():
            self._changed.zero_()
            if self._unconfirmed is not None:
                self._last_sequence, self._unconfirmed = self._unconfirmed.sequence, None
            self._written_step, self._stale = self._step, True

    def _catch_up(self) -> None:
        """After a load, takes the loaded rows, optimizer and step count."""
        with self.lock:
            if not self._stale:
                return
            check_cacheable(self.variable)
            stats = self.store._rows.fetch(self.name)
            if stats.columns != self._columns:
                raise ArgumentError(
                    f'variable "{stats.name}" was replaced during the pass by one with the columns'
                    f" {stats.columns}; start the passes again"
                )
            self._fetch(np.arange(self.keys.size))
            self._spec, self._stale = stats.spec, False
            self._written_step = self._step = stats.steps

    @torch.no_grad()
    def _fetch(self, places: Keys) -> None:
        for start in range(0, places.size, self._rows_per_piece):
            some = places[start : start + self._rows_per_piece]
            pulled = self.variable.pull(self.keys[some], columns=[WEIGHTS, *self._state])
            self._fetched[some] = pulled[WEIGHTS]
            pulled["absent"] = ~self.variable.contains(self.keys[some])
            index = torch.from_numpy(some).to(self._keys.device)
            for name, column in {
                WEIGHTS: self.weights,
                "absent": self._absent,
                **self._state,
            }.items():
                column[index] = torch.from_numpy(pulled[name]).to(column.device)

    def _on_device(self, keys: Any) -> torch.Tensor:
        plain = isinstance(keys, torch.Tensor) and keys.dtype in (torch.int32, torch.int64)
        return (keys if plain else torch.tensor(as_keys(keys))).to(self._keys.device, torch.int64)

    def lookup(self, given: Any, padding: int | None, missing: str, trained: bool) -> torch.Tensor:
        self._catch_up()
        keys = self._on_device(given).contiguous()
        places = torch.searchsorted(self._keys, keys).clamp_(max=max(self.keys.size - 1, 0))
        if (unknown := keys[self._keys[places] != keys] if self.keys.size else keys).numel():
            raise ArgumentError(
                f'variable "{self.name}": the key {int(unknown.flatten()[0])} is not in this pass'
            )
        padded = None if padding is None else int(np.searchsorted(self.keys, padding))
        weights = self.weights if trained else self.weights.detach()
        rows = functional.embedding(places, weights, padded, sparse=True)
        if missing == "zeros" or padding is not None:
            hidden = self._absent[places] & (True if missing == "zeros" else keys == padding)
            # Such a row reads as zeros, and still gets its gradient.
            rows = rows - rows.detach() * hidden.unsqueeze(-1)
        return rows

    def pool(
        self, bags: BagArguments, mode: str, padding: int | None, missing: str, trained: bool
    ) -> torch.Tensor:
        keys, offsets, factors, last_offset = bags.as_pytorch_takes(self._on_device)
        rows = self.lookup(keys.flatten(), padding, missing, trained)
        places = torch.arange(keys.numel(), device=keys.device).view_as(keys)
        if padding is not None:
            places = places.masked_fill(keys == padding, len(rows))
        return functional.embedding_bag(
            places,
            functional.pad(rows, (0, 0, 0, 1)),
            offsets,
            mode=mode,
            per_sample_weights=None if factors is None else factors.to(rows),
            include_last_offset=last_offset,
            padding_idx=len(rows),
        )

    def add_gradient(self, keys: Keys, rows: Floats) -> None:
        """Adds gradients that were computed outside autograd."""
        places = torch.from_numpy(np.searchsorted(self.keys, keys))
        gradient = torch.sparse_coo_tensor(
            places[None], torch.from_numpy(rows), self.weights.shape, check_invariants=True
        ).to(self.weights.device)
        self.weights.grad = gradient if self.weights.grad is None else self.weights.grad + gradient

    def gradient_by_key(self) -> tuple[Keys, Floats] | None:
        if (gradient := self.gradient()) is None:
            return None
        return self.keys[gradient.indices()[0].cpu().numpy()], gradient.values().cpu().numpy()

    def gradient(self) -> torch.Tensor | None:
        """Returns the gradient as a sparse tensor that has each row once, or None."""
        if self.weights.grad is not None:
            self.weights.grad = self.weights.grad.coalesce()
        return self.weights.grad

    def step(self, lr: float | None) -> None:
        if (gradient := self.gradient()) is not None:
            self.weights.grad = None
            with self.lock:
                self._catch_up()
                self._apply(gradient, lr)

    @torch.no_grad()
    def _apply(self, gradient: torch.Tensor, lr: float | None) -> None:
        rule: Any = self._spec.optimizer
        rate = rule.lr if lr is None else lr
        places, g = gradient.indices()[0], gradient.values()
        if not g.isfinite().all():
            raise ArgumentError(f'variable "{self.name}": a gradient is not finite')
        rows = old_rows = self.weights[places]
        if isinstance(rule, AdamW):
            rows = rows * (1 - rate * rule.weight_decay)
        else:
            g = g + rule.weight_decay * rows
        self._step += 1
        state = {name: column[places] for name, column in self._state.items()}
        rows = _finite_or(rows - rate * _direction(rule, self._step, g, state), old_rows)
        self.weights[places] = rows.clamp_(*rule.weight_bounds) if rule.weight_bounds else rows
        for name, column in self._state.items():
            column[places] = _finite_or(state[name], column[places])
        self._changed[places], self._absent[places] = True, False

    def write_back(self) -> None:
        """Sends the store the changes and steps since the last call.

        The changes are added to the store's weights, so other trainers' changes are kept.
        """
        # An error or Ctrl-C may stop this anywhere, and a signal handler may run it again from
        # anywhere. So each piece takes its number before it reads what to send: if a handler then
        # sends those changes, it uses up that number, and the store skips the piece.
        with self.lock, self._device_is_idle():
            if self._unconfirmed is not None:
                self._send(self._unconfirmed)
            for index in self._changed.nonzero().flatten().split(self._rows_per_piece):
                sequence = self._last_sequence + 1
                if len(index := index[self._changed[index]]):
                    self._send(self._piece_of_rows(sequence, index))
                    self._changed[index] = False
            while self.unwritten_steps:
                self._send(self._piece_of_steps(self._last_sequence + 1))

    def _piece_of_rows(self, sequence: int, index: torch.Tensor) -> _Piece:
        name, places = self.name, index.cpu().numpy()
        keys, fetched = self.keys[places], self._fetched[places]
        weights = self.weights.detach()[index].cpu().numpy()
        largest = torch.finfo(getattr(torch, self._spec.dtype)).max
        writes = [
            # A shrink may have dropped a row since its fetch. Restore it before adding the change.
            Write(WriteKind.insert, name, keys, {WEIGHTS: fetched.clip(-largest, largest)}),
            Write(WriteKind.add, name, keys, {WEIGHTS: weights - fetched}),
        ]
        if state := {column: values[index] for column, values in self._state.items()}:
            writes.append(Write(WriteKind.assign, name, keys, state))
        return _Piece(sequence, writes, places, weights, self._written_step)

    def _piece_of_steps(self, sequence: int) -> _Piece:
        """Only a push advances the store's step count, so this has an empty push for each step."""
        keys, weights = self.keys[:0], self._fetched[:0]
        written = self._written_step
        count = min(_STEPS_PER_WRITE, self._step - written)
        writes = [Write(WriteKind.push, self.name, keys, {WEIGHTS: weights})] * count
        return _Piece(sequence, writes, keys, weights, written + count)

    def _send(self, piece: _Piece) -> None:
        """Safe to repeat, from any point."""
        if piece.sequence <= self._last_sequence or not piece.writes:
            return  # A signal handler has sent these changes.
        self._unconfirmed = piece
        self.written[piece.places] = True
        self.store._rows.write(piece.writes, once_as=(self._writer, piece.sequence))
        if self._unconfirmed is piece:
            self._fetched[piece.places] = piece.weights
            self._written_step = max(self._written_step, piece.step)
            self._last_sequence = max(self._last_sequence, piece.sequence)
            self._unconfirmed = None
