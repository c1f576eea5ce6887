"""Pulls the rows of lookups, pools them, and joins the results to autograd."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd.function import once_differentiable

from sparsekv import _caches, _native
from sparsekv._arrays import Floats, as_floats, as_keys, as_tally
from sparsekv._errors import ArgumentError
from sparsekv._rows import WEIGHTS, Read
from sparsekv.torch._bags import BagArguments, Bags
from sparsekv.torch._gradients import Push
from sparsekv.torch._table import Table

Tallies: TypeAlias = dict[str, NDArray[np.float64]]


class Request(NamedTuple):
    """One lookup in one table, as a module asks for it."""

    table: Table
    # The input through which autograd reaches the table. None if the lookup trains nothing.
    anchor: torch.Tensor | None
    arguments: BagArguments
    mode: str | None  # How bags are pooled. None gives each key's row.
    padding: int | None
    missing: str


def _tallies_of(shape: tuple[int, ...], show: Any, click: Any) -> Tallies:
    """Returns the shows and clicks that are given, broadcast to `shape` and then flattened."""
    given = {"show": show, "click": click}
    tallies = {k: as_tally(v, k, shape).ravel() for k, v in given.items() if v is not None}
    for name, values in tallies.items():
        # Checked now, since a push that is refused would lose the step's other gradients too.
        if not ((values >= 0) & np.isfinite(values)).all():
            raise ArgumentError(f"{name} must be finite and zero or more")
    return tallies


def _counts_clicks(table: Table) -> bool:
    return table.variable._store._rows.describe(table.variable.name).spec.accessor is not None


class Lookup:
    """A checked request, and the arithmetic of its forward and backward passes."""

    def __init__(self, request: Request, show: Any, click: Any) -> None:
        self.request = request
        self.bags: Bags | None = None
        self.tallies: Tallies = {}
        tallied = (show is not None or click is not None) and _counts_clicks(request.table)
        if request.mode is None:
            keys = as_keys(request.arguments.keys)
            self.keys, self._shape = keys.flatten(), keys.shape
            self.tallies = _tallies_of(keys.shape, show, click) if tallied else {}
            return
        self.bags = bags = Bags.parse(request.arguments, request.padding)
        self.keys, self._shape = bags.keys, (len(bags.bounds) - 1,)
        if bags.weights is not None and request.mode != "sum":
            raise ArgumentError(f'per_sample_weights needs mode="sum", not "{request.mode}"')
        self.weights = None if bags.weights is None else bags.weights.to("cpu", torch.float32)
        self._factors = None if self.weights is None else self.weights.detach().numpy().copy()
        if tallied:
            by_bag = _tallies_of(self._shape, show, click)
            self.tallies = {k: np.repeat(v, np.diff(bags.bounds)) for k, v in by_bag.items()}

    def reads(self) -> list[Read]:
        """Returns the reads whose results `rows_from` takes."""
        name, padding = self.request.table.variable.name, self.request.padding
        reads = [Read(name, self.keys, missing=self.request.missing)]
        if padding is not None and self.bags is None:
            reads.append(Read(name, as_keys(padding), missing="zeros"))
        return reads

    def rows_from(self, rows: Floats, padding_row: Floats | None = None) -> Floats:
        if padding_row is not None:
            rows[self.keys == self.request.padding] = padding_row
        return rows

    def _native_bags(self, bags: Bags, dim: int) -> "_native.Bags":
        return bags.bounds, self._factors, dim, self.request.mode == "mean"

    @staticmethod
    def _maxima(bags: Bags, rows: Floats) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each bag's largest values, and the rows that they come from."""
        places, starts = torch.arange(len(rows), device="cpu"), torch.from_numpy(bags.bounds[:-1])
        maxima, _, _, sources = torch.embedding_bag(
            torch.from_numpy(rows).requires_grad_(), places, starts, mode=2
        )
        return maxima.detach(), sources

    def output(self, rows: Floats) -> torch.Tensor:
        dim = rows.shape[1]
        if self.bags is None:
            return torch.from_numpy(rows.reshape(*self._shape, dim))
        if self.request.mode == "max":
            return self._maxima(self.bags, rows)[0]
        pooled = np.empty((*self._shape, dim), np.float32)
        _native.pool(self._native_bags(self.bags, dim), rows, pooled)
        return torch.from_numpy(pooled)

    def push(self, grad: torch.Tensor, rows: Floats | None) -> Push:
        """Returns the table's gradients, given the output's. Only mode "max" needs the rows."""
        given = as_floats(grad, "the gradient").reshape(-1, dim := grad.shape[-1])
        if self.bags is None:
            padding = self.request.padding
            # Copied, since the tensor may be the caller's.
            kept = slice(None) if padding is None else self.keys != padding
            columns: dict[str, NDArray[Any]] = {WEIGHTS: given.copy(), **self.tallies}
            return self.keys[kept], {name: column[kept] for name, column in columns.items()}
        if rows is not None and self.request.mode == "max":
            gradients = np.zeros_like(rows)
            filled = np.diff(self.bags.bounds) > 0
            sources = self._maxima(self.bags, rows)[1].numpy()
            np.put_along_axis(gradients, sources[filled], given[filled], axis=0)
        else:
            gradients = np.empty((len(self.keys), dim), np.float32)
            _native.row_gradients(self._native_bags(self.bags, dim), given, gradients)
        return self.keys, {WEIGHTS: gradients, **self.tallies}

    def weight_gradients(self, grad: torch.Tensor, rows: Floats) -> torch.Tensor:
        """Returns the gradient of the per-sample weights that are in bags."""
        assert self.bags is not None
        result = np.empty(len(self.keys), np.float32)
        bags = self._native_bags(self.bags, rows.shape[1])
        _native.weight_gradients(bags, rows, as_floats(grad, "the gradient"), result)
        return torch.from_numpy(result)


def prepare(requests: Sequence[Request], show: Any, click: Any) -> None:
    """The checks that come before any lookups."""
    for request in requests:
        request.table.copies.check()
        _caches.write_back_kept(request.table.variable._store, request.table.variable.name)
    tallied = show is not None or click is not None
    if tallied and not any(_counts_clicks(request.table) for request in requests):
        raise ArgumentError("show and click need a variable with the click-through accessor")


def pull(lookups: Sequence[Lookup]) -> list[Floats]:
    """Returns the rows of each lookup's keys, with one round trip to each store."""
    by_store: dict[Any, list[tuple[int, list[Read]]]] = defaultdict(list)
    for place, lookup in enumerate(lookups):
        by_store[lookup.request.table.variable.store].append((place, lookup.reads()))
    rows: list[Any] = [None] * len(lookups)
    for store, wanted in by_store.items():
        results = iter(store._rows.read([read for _, reads in wanted for read in reads]))
        for place, reads in wanted:
            rows[place] = lookups[place].rows_from(*[next(results)[WEIGHTS] for _ in reads])
    return rows


class _ToTable(torch.autograd.Function):
    """Gives a lookup's output, and records the table's gradients in the backward pass."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, lookup: Lookup, rows: Floats) -> torch.Tensor:
        ctx.lookup, ctx.rows = lookup, rows if lookup.request.mode == "max" else None
        return lookup.output(rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, ...]:
        ctx.lookup.request.table.gradients.add(ctx.lookup.push(grad, ctx.rows))
        return None, None, None


class _ToWeights(torch.autograd.Function):
    """Passes an output through, and gives the per-sample weights their gradient.

    It is a node of its own, since autograd.grad may ask for that gradient alone, and the table must
    then record none.
    """

    @staticmethod
    def forward(
        ctx: Any, output: torch.Tensor, weights: torch.Tensor, lookup: Lookup, rows: Floats
    ) -> torch.Tensor:
        ctx.lookup, ctx.rows = lookup, rows
        return output.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return grad, ctx.lookup.weight_gradients(grad, ctx.rows), None, None


def _tracked_output(lookup: Lookup, rows: Floats) -> torch.Tensor:
    anchor = lookup.request.anchor
    output = lookup.output(rows) if anchor is None else _ToTable.apply(anchor, lookup, rows)
    if lookup.bags is not None and lookup.weights is not None and lookup.weights.requires_grad:
        output = _ToWeights.apply(output, lookup.weights, lookup, rows)
    return output


def look_up(requests: Sequence[Request], show: Any, click: Any) -> list[torch.Tensor]:
    """Returns each request's output, which is on the CPU unless a pass cache has the rows."""
    prepare(requests, show, click)
    outputs: list[Any] = []
    lookups: dict[int, Lookup] = {}
    for place, request in enumerate(requests):
        table, anchor, arguments, mode, padding, missing = request
        if (cached := table.gradients.cached) is None:
            lookups[place] = Lookup(request, show, click)
            outputs.append(None)
        elif mode is None:
            outputs.append(cached.lookup(arguments.keys, padding, missing, anchor is not None))
        else:
            outputs.append(cached.pool(arguments, mode, padding, missing, anchor is not None))
    for (place, lookup), rows in zip(lookups.items(), pull([*lookups.values()]), strict=True):
        outputs[place] = _tracked_output(lookup, rows)
    return outputs
