"""Some of a variable's rows on a device, with its optimizer."""

import math
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from sparsekv._arrays import Keys, as_keys
from sparsekv._errors import ArgumentError
from sparsekv._native import WriteKind
from sparsekv._optimizers import SGD, Adagrad, Adam, AdamW, RowwiseAdagrad
from sparsekv._rows import WEIGHTS, Write, type_of
from sparsekv._variables import SparseVariable

_PIECE_BYTES = 64 << 20
_STEPS_PER_WRITE = 1000


def check_cacheable(variable: SparseVariable) -> None:
    spec = variable.spec
    if type(spec.optimizer) not in (SGD, Adagrad, RowwiseAdagrad, Adam, AdamW):
        lacking = type(spec.optimizer).__name__
    elif spec.admission or spec.accessor:
        lacking = type(spec.admission or spec.accessor).__name__
    else:
        return
    raise ArgumentError(f'variable "{variable.name}": a pass cache cannot reproduce {lacking}')


def _direction(
    rule: Any, step: int, g: torch.Tensor, state: dict[str, torch.Tensor]
) -> torch.Tensor:
    """What the weights lose, at a rate of one. It changes `state` in place."""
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
    root = state["exp_avg_sq"].lerp_(g * g, 1 - second).sqrt() / bias
    root += rule.eps if isinstance(rule, AdamW) else rule.eps / bias
    return torch.where(root == 0, 0, mean / root)


class CachedRows:
    """Used by one thread at a time."""

    def __init__(self, variable: SparseVariable, keys: Keys, device: torch.device) -> None:
        """Fetches the rows of `keys`, which are sorted and distinct."""
        check_cacheable(variable)
        stats = variable.store._rows.fetch(variable.name)
        self.variable, self.keys, self._spec = variable, keys, stats.spec
        self._keys = torch.from_numpy(keys).to(device)
        self._state = {
            name: torch.empty(keys.size, width, dtype=torch.float32, device=device)
            for name, width in stats.columns.items()
            if type_of(name) is np.float32
        }
        self._piece = _PIECE_BYTES // (8 + 4 * sum(stats.columns.values())) + 1
        self.weights = self._state.pop(WEIGHTS).requires_grad_()
        self._fetched = np.empty(self.weights.shape, np.float32)
        self._absent = torch.empty(keys.size, dtype=torch.bool, device=device)
        self._changed = torch.zeros_like(self._absent)
        self.written = np.zeros(keys.size, bool)
        self._written_step = self._step = 0
        self._fetch(np.arange(keys.size))

    def begin(self, changed_since: Keys) -> None:
        """Fetches again the rows that the last pass has written since."""
        stats = self.variable.store._rows.fetch(self.variable.name)
        if stats.spec != self._spec:
            raise ArgumentError(f'variable "{self.variable.name}" changed its spec between passes')
        self._written_step = self._step = stats.steps
        self._fetch(np.flatnonzero(np.isin(self.keys, changed_since, assume_unique=True)))

    @torch.no_grad()
    def _fetch(self, places: Keys) -> None:
        for start in range(0, places.size, self._piece):
            some = places[start : start + self._piece]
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
        keys = self._on_device(given).contiguous()
        places = torch.searchsorted(self._keys, keys).clamp_(max=max(self.keys.size - 1, 0))
        if (strangers := keys[self._keys[places] != keys] if self.keys.size else keys).numel():
            raise ArgumentError(
                f'variable "{self.variable.name}": the key {int(strangers.flatten()[0])} is not'
                " in this pass"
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
        self,
        arguments: Any,
        mode: str,
        last_offset: bool,
        padding: int | None,
        missing: str,
        trained: bool,
    ) -> torch.Tensor:
        """`arguments` are those of nn.EmbeddingBag."""
        given, offsets, factors = [*arguments, None, None][:3]
        keys = self._on_device(given)
        rows = self.lookup(keys.flatten(), padding, missing, trained)
        places = torch.arange(keys.numel(), device=keys.device).view_as(keys)
        if padding is not None:
            places = places.masked_fill(keys == padding, len(rows))
        return functional.embedding_bag(
            places,
            functional.pad(rows, (0, 0, 0, 1)),
            None if offsets is None else self._on_device(offsets),
            mode=mode,
            per_sample_weights=None if factors is None else factors.to(rows),
            include_last_offset=last_offset and offsets is not None,
            padding_idx=len(rows),
        )

    def gradient(self) -> torch.Tensor | None:
        """Sparse, with each row once."""
        if self.weights.grad is not None:
            self.weights.grad = self.weights.grad.coalesce()
        return self.weights.grad

    @torch.no_grad()
    def step(self, lr: float | None) -> None:
        if (gradient := self.gradient()) is None:
            return
        self.weights.grad = None
        rule: Any = self._spec.optimizer
        rate = rule.lr if lr is None else lr
        places, g = gradient.indices()[0], gradient.values()
        if not g.isfinite().all():
            raise ArgumentError(f'variable "{self.variable.name}": a gradient is not finite')
        rows = self.weights[places]
        if isinstance(rule, AdamW):
            rows *= 1 - rate * rule.weight_decay
        else:
            g = g + rule.weight_decay * rows
        self._step += 1
        state = {name: column[places] for name, column in self._state.items()}
        rows -= rate * _direction(rule, self._step, g, state)
        self.weights[places] = rows.clamp_(*rule.weight_bounds) if rule.weight_bounds else rows
        for name, column in self._state.items():
            column[places] = state[name]
        self._changed[places], self._absent[places] = True, False

    def write_back(self) -> None:
        """Adds the changes since the last call, so that other trainers' stay."""
        name, rows = self.variable.name, self.variable.store._rows
        changed = self._changed.nonzero().flatten()
        for index in changed.split(self._piece) if len(changed) else ():
            some = index.cpu().numpy()
            weights = self.weights.detach()[index].cpu().numpy()
            deltas = weights - self._fetched[some]
            state = {column: values[index] for column, values in self._state.items()}
            writes = [Write(WriteKind.add, name, self.keys[some], {WEIGHTS: deltas})]
            rows.write(
                writes + [Write(WriteKind.assign, name, self.keys[some], state)] * bool(state)
            )
            self._fetched[some], self.written[some], self._changed[index] = weights, True, False
        # Only a push counts a step.
        empty = Write(WriteKind.push, name, self.keys[:0], {WEIGHTS: self._fetched[:0]})
        while count := min(_STEPS_PER_WRITE, self._step - self._written_step):
            rows.write([empty] * count)
            self._written_step += count
