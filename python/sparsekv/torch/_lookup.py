"""Joins pulled rows to autograd, alone or pooled in bags."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd.function import once_differentiable

from sparsekv import _native
from sparsekv._arrays import Floats, Keys, as_floats, as_keys, as_tally
from sparsekv._errors import ArgumentError
from sparsekv._rows import WEIGHTS
from sparsekv.torch._gradients import Gradients

Tallies: TypeAlias = dict[str, NDArray[np.float64]]


def tallies_of(shape: tuple[int, ...], show: Any, click: Any) -> Tallies:
    """Returns the shows and clicks that are given, broadcast to `shape` and then flattened."""
    given = {"show": show, "click": click}
    tallies = {k: as_tally(v, k, shape).ravel() for k, v in given.items() if v is not None}
    for name, values in tallies.items():
        # Checked now, since a push that is refused would lose the step's other gradients too.
        if not ((values >= 0) & np.isfinite(values)).all():
            raise ArgumentError(f"{name} must be finite and zero or more")
    return tallies


@dataclass
class Lookup:
    """What the backward pass needs to know of one lookup.

    `keys` is a flat copy that the caller cannot change. `gradients` is None if nothing is trained.
    """

    keys: Keys
    gradients: Gradients | None
    padding: int | None = None
    tallies: Tallies = field(default_factory=dict)

    @property
    def anchor(self) -> torch.Tensor | None:
        return None if self.gradients is None else self.gradients.anchor

    def record(self, rows: Floats) -> None:
        if self.gradients is None:
            return
        kept = slice(None) if self.padding is None else self.keys != self.padding
        columns: dict[str, NDArray[Any]] = {WEIGHTS: rows, **self.tallies}
        self.gradients.resolve().add((self.keys[kept], {k: v[kept] for k, v in columns.items()}))


@dataclass
class Bags:
    """Bag i has the keys from bounds[i] up to bounds[i + 1]."""

    keys: Keys
    bounds: Keys
    weights: torch.Tensor | None

    @classmethod
    def parse(
        cls,
        input: Any,
        offsets: Any = None,
        weights: torch.Tensor | None = None,
        include_last_offset: bool = False,
    ) -> "Bags":
        """Takes the arguments of nn.EmbeddingBag."""
        keys = as_keys(input)
        if weights is not None and tuple(weights.shape) != keys.shape:
            raise ArgumentError(
                f"per_sample_weights has the shape {tuple(weights.shape)}, and input {keys.shape}"
            )
        weights = None if weights is None else weights.reshape(-1)
        if keys.ndim == 2 and offsets is None:
            return cls(keys.flatten(), np.arange(len(keys) + 1) * keys.shape[1], weights)
        if keys.ndim != 1 or offsets is None or (starts := as_keys(offsets)).ndim != 1:
            raise ArgumentError("input must be 2-D without offsets, or 1-D with 1-D offsets")
        bounds = starts.copy() if include_last_offset else np.append(starts, keys.size)
        if not starts.size and not include_last_offset:
            bounds[0] = 0
        if not bounds.size or bounds[0] or bounds[-1] > keys.size or (np.diff(bounds) < 0).any():
            raise ArgumentError(
                f"offsets must start at 0, never fall, and stay within the {keys.size} keys"
            )
        end = bounds[-1]
        return cls(keys[:end].copy(), bounds, None if weights is None else weights[:end])

    def tallies(self, show: Any, click: Any) -> Tallies:
        """Returns each key's tallies, which are those of its bag."""
        by_bag = tallies_of((len(self.bounds) - 1,), show, click)
        return {name: np.repeat(each, np.diff(self.bounds)) for name, each in by_bag.items()}

    def without(self, padding: int | None) -> "Bags":
        if padding is None:
            return self
        kept = self.keys != padding
        kept_before = np.concatenate([[0], np.cumsum(kept)])
        weights = None if self.weights is None else self.weights[torch.from_numpy(kept)]
        return Bags(self.keys[kept], kept_before[self.bounds], weights)


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, lookup: Lookup, rows: Floats) -> torch.Tensor:
        ctx.lookup = lookup
        return torch.from_numpy(rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, ...]:
        # A copy, since the tensor may be the caller's.
        ctx.lookup.record(grad.numpy().copy().reshape(-1, grad.shape[-1]))
        return None, None, None


class _Pooled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        source: torch.Tensor | None,
        weights: torch.Tensor | None,
        lookup: Lookup,
        rows: Floats,
        bags: "_native.Bags",
    ) -> torch.Tensor:
        ctx.lookup, ctx.bags = lookup, bags
        ctx.rows = rows if ctx.needs_input_grad[1] else None
        pooled = np.empty((len(bags[0]) - 1, rows.shape[1]), np.float32)
        _native.pool(bags, rows, pooled)
        return torch.from_numpy(pooled)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        pooled = as_floats(grad, "the gradient")
        count = len(ctx.lookup.keys)
        of_rows = of_weights = None
        if ctx.needs_input_grad[0]:
            rows = np.empty((count, pooled.shape[1]), np.float32)
            _native.row_gradients(ctx.bags, pooled, rows)
            if ctx.needs_input_grad[1]:
                of_rows = torch.from_numpy(rows)
            else:
                ctx.lookup.record(rows)
        if ctx.needs_input_grad[1]:
            of_weights = torch.empty(count, dtype=torch.float32, device="cpu")
            _native.weight_gradients(ctx.bags, ctx.rows, pooled, of_weights.numpy())
        return of_rows, of_weights, None, None, None


def track(lookup: Lookup, rows: Floats) -> torch.Tensor:
    """Returns the rows as a tensor on the CPU."""
    if lookup.gradients is None:
        return torch.from_numpy(rows)
    tracked: torch.Tensor = _Rows.apply(lookup.anchor, lookup, rows)
    return tracked


def pool(
    bags: Bags, rows: Floats, mode: str, gradients: Gradients | None, tallies: Tallies
) -> torch.Tensor:
    """Returns one row for each bag, on the CPU. `rows` are those of the bags' keys."""
    lookup = Lookup(bags.keys, gradients, tallies=tallies)
    if bags.weights is not None and mode != "sum":
        raise ArgumentError(f'per_sample_weights needs mode="sum", not "{mode}"')
    if mode == "max":
        positions = torch.arange(len(rows), device="cpu")
        return torch.nn.functional.embedding_bag(
            positions, track(lookup, rows), torch.from_numpy(bags.bounds[:-1]), mode="max"
        )
    weights = None if bags.weights is None else bags.weights.to("cpu", torch.float32)
    factors = None if weights is None else weights.detach().numpy().copy()
    fields = (bags.bounds, factors, rows.shape[1], mode == "mean")
    # autograd.grad may ask for the per-sample weights' gradient alone, which must not record the
    # rows' gradients. So trainable weights give the rows a graph node of their own.
    source = track(lookup, rows) if weights is not None and weights.requires_grad else lookup.anchor
    pooled: torch.Tensor = _Pooled.apply(source, weights, lookup, rows, fields)
    return pooled
