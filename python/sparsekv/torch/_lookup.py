"""One lookup in one table: its checks, and the arithmetic that a plan does not do."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from sparsekv import _caches, _native
from sparsekv._arrays import Floats, as_floats, as_tally
from sparsekv._errors import ArgumentError
from sparsekv._rows import WEIGHTS
from sparsekv.torch._bags import BagArguments, Bags, keys_of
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
    """A checked request.

    A plan pools its rows and sums its gradients, unless it `needs_rows`. The plan then gives a row
    for each key, and the methods here do the rest.
    """

    def __init__(self, request: Request, show: Any, click: Any) -> None:
        self.request = request
        self.bags: Bags | None = None
        self.tallies: Tallies = {}
        self.weights: torch.Tensor | None = None
        self._factors: Floats | None = None
        tallied = (show is not None or click is not None) and _counts_clicks(request.table)
        if request.mode is None:
            keys = keys_of(request.arguments.keys)
            self.keys, self.shape = keys.flatten(), keys.shape
            self.tallies = _tallies_of(keys.shape, show, click) if tallied else {}
            self.needs_rows = request.padding is not None
            return
        self.bags = bags = Bags.parse(request.arguments, request.padding)
        self.keys, self.shape = bags.keys, (len(bags.bounds) - 1,)
        self.needs_rows = request.mode == "max"
        if bags.weights is not None:
            if request.mode != "sum":
                raise ArgumentError(f'per_sample_weights needs mode="sum", not "{request.mode}"')
            self.weights = bags.weights.to("cpu", torch.float32)
            self._factors = self.weights.detach().numpy().copy()
            self.needs_rows = self.weights.requires_grad
        if tallied:
            by_bag = _tallies_of(self.shape, show, click)
            self.tallies = {k: np.repeat(v, np.diff(bags.bounds)) for k, v in by_bag.items()}

    def new_result(self, dim: int) -> Floats:
        """Returns a matrix for the plan to fill."""
        pooled = self.bags is not None and not self.needs_rows
        return np.empty((self.shape[0] if pooled else self.keys.size, dim), np.float32)

    def pulled_into(self, result: Floats) -> "_native.LookupOp":
        if self.bags is None or self.needs_rows:
            return self.keys, result, None, None, False
        return self.keys, result, self.bags.bounds, self._factors, self.request.mode == "mean"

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

    def output(self, result: Floats) -> torch.Tensor:
        """Turns the matrix that the plan fills into the module's output."""
        dim = result.shape[1]
        if self.bags is None:
            return torch.from_numpy(result.reshape(*self.shape, dim))
        if not self.needs_rows:
            return torch.from_numpy(result)
        if self.request.mode == "max":
            return self._maxima(self.bags, result)[0]
        pooled = np.empty((*self.shape, dim), np.float32)
        _native.pool(self._native_bags(self.bags, dim), result, pooled)
        return torch.from_numpy(pooled)

    def push(self, grad: Floats | torch.Tensor, rows: Floats | None) -> Push:
        """Returns a gradient for each key, given the output's. Only mode "max" needs the rows."""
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
        _caches.write_back_kept(request.table.variable._store, request.table.variable._name)
    tallied = show is not None or click is not None
    if tallied and not any(_counts_clicks(request.table) for request in requests):
        raise ArgumentError("show and click need a variable with the click-through accessor")
