"""The pull and the push of one training step, for any number of variables."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sparsekv import _native
from sparsekv._arrays import Floats, Keys, as_floats, as_keys, as_name, as_tally, choose
from sparsekv._errors import ArgumentError, ArgumentTypeError
from sparsekv._rows import WEIGHTS, PlannedWrite, Rows, Schema, reads_zeros

# What the offsets are. "starts": where each bag starts. "bounds": those, and the end of the last
# bag. "window": bounds within keys that other features share, so they need not start at 0.
Layout: TypeAlias = Literal["starts", "bounds", "window"]


@lru_cache(maxsize=16)
def _even_bounds(bags: int, size: int) -> Keys:
    """Callers share the result, and must not change it."""
    return np.arange(bags + 1) * size


def bounds_of(keys: Keys, offsets: Keys | None, layout: Layout) -> tuple[Keys, slice]:
    """Returns the bounds of bags, from 0, and the part of the flattened keys that they cover."""
    if keys.ndim == 2 and offsets is None:
        return _even_bounds(*keys.shape), slice(None)
    if keys.ndim != 1 or offsets is None or offsets.ndim != 1:
        raise ArgumentError("input must be 2-D without offsets, or 1-D with 1-D offsets")
    bounds = np.empty(offsets.size + (layout == "starts"), np.int64)
    if (covered := _native.fill_bounds(offsets, keys.size, layout, bounds)) is None:
        raise ArgumentError(
            f"offsets must start at 0, never fall, and stay within the {keys.size} keys"
        )
    return bounds, slice(*covered)


class Lookup(NamedTuple):
    """Keys to look up in one sparse variable. See Store.plan.

    Attributes:
        name: The variable's name.
        keys: Of any shape. With a mode, each row of 2-D keys is a bag, unless there are offsets.
        mode: "sum" or "mean" pools each bag's rows into one. None gives each key's row.
        offsets: Where each bag starts in 1-D keys.
        weights: For the mode "sum", a factor for each key.
    """

    name: str
    keys: ArrayLike
    mode: Literal["sum", "mean"] | None = None
    offsets: ArrayLike | None = None
    weights: ArrayLike | None = None


class _Checked:
    """A Lookup's arrays, as the native module takes them."""

    def __init__(self, lookup: Lookup) -> None:
        if not isinstance(lookup, Lookup):
            raise ArgumentTypeError(f"a plan takes sparsekv.Lookup, not {type(lookup).__name__}")
        self.name, keys = as_name(lookup.name), as_keys(lookup.keys)
        self.keys, self.shape, self.mean = keys.ravel(), keys.shape, False
        self.bounds: Keys | None = None
        self.weights: Floats | None = None
        if lookup.weights is not None and lookup.mode != "sum":
            raise ArgumentError('weights need mode="sum"')
        if lookup.mode is None:
            if lookup.offsets is not None:
                raise ArgumentError('offsets need mode="sum" or "mean"')
            return
        self.mean = choose(lookup.mode, "mode", {"sum": False, "mean": True})
        offsets = None if lookup.offsets is None else as_keys(lookup.offsets)
        self.bounds, covered = bounds_of(keys, offsets, "starts")
        self.keys, self.shape = self.keys[covered], (len(self.bounds) - 1,)
        if lookup.weights is not None:
            weights = as_floats(lookup.weights, "the weights")
            if weights.shape != keys.shape:
                raise ArgumentError(f"got weights of shape {weights.shape} for keys {keys.shape}")
            self.weights = weights.ravel()[covered]

    def pulled_into(self, output: Floats) -> "_native.LookupOp":
        return self.keys, output.reshape(-1, output.shape[-1]), self.bounds, self.weights, self.mean

    def gradient(self, given: Any, shape: tuple[int, ...]) -> "_native.GradientOp":
        columns = dict(given) if isinstance(given, Mapping) else {WEIGHTS: given}
        if WEIGHTS not in columns or columns.keys() - {WEIGHTS, "show", "click"}:
            raise ArgumentError('a gradient\'s dict has "weights", and may have "show" and "click"')
        values = as_floats(columns[WEIGHTS], f'variable "{self.name}": the gradient')
        if values.shape != shape:
            raise ArgumentError(
                f'variable "{self.name}": got a gradient of shape {values.shape}, and need {shape}'
            )

        def by_key(name: str) -> Any:
            if name not in columns:
                return None
            tally = as_tally(columns[name], name, self.shape).ravel()
            return tally if self.bounds is None else np.repeat(tally, np.diff(self.bounds))

        return values.reshape(-1, shape[-1]), by_key("show"), by_key("click")


class Plan:
    """The outputs of a step's lookups, and what its push needs. See Store.plan.

    Attributes:
        outputs: For each lookup, an array with a row for each key or each bag.
    """

    def __init__(self, rows: Rows, lookups: Sequence[Lookup], missing: str) -> None:
        self._rows, zeros = rows, reads_zeros(missing)
        self._lookups = [_Checked(lookup) for lookup in lookups]
        self._places: dict[str, list[int]] = {}  # Of each variable's lookups.
        for place, lookup in enumerate(self._lookups):
            self._places.setdefault(lookup.name, []).append(place)

        def pull(schemas: Sequence[Schema]) -> list[_native.VariablePlan]:
            self.outputs: list[Floats] = []
            for lookup, schema in zip(self._lookups, schemas, strict=True):
                if schema.spec.shape is not None:
                    raise ArgumentError(f'variable "{lookup.name}" is dense, so it takes no keys')
                self.outputs.append(np.empty((*lookup.shape, schema.spec.dim), np.float32))
            variables = [
                (name, zeros, [self._lookups[i].pulled_into(self.outputs[i]) for i in places])
                for name, places in self._places.items()
            ]
            return rows.pull_planned(variables, will_push=True)

        self._plans = rows.call_with_schemas([lookup.name for lookup in self._lookups], pull)
        self._shapes = [output.shape for output in self.outputs]

    def push(
        self, grads: Sequence[Any], *, lr: float | Mapping[str, float | None] | None = None
    ) -> None:
        """Takes one optimizer step on each variable, in one write.

        Args:
            grads: The gradient of each output. In place of one, a dict may hold it as "weights",
                beside "show" and "click" for each key or bag.
            lr: One rate for all variables, or rates by name.
        """
        if not isinstance(grads, Sequence) or len(grads) != len(self._lookups):
            raise ArgumentError(
                f"grads must be a list of {len(self._lookups)}, one for each lookup"
            )
        rates = lr if isinstance(lr, Mapping) else dict.fromkeys(self._places, lr)
        if strays := rates.keys() - self._places.keys():
            raise ArgumentError(f"lr names {strays.pop()!r}, and the plan {list(self._places)}")
        gradients = [
            (plan, [self._lookups[i].gradient(grads[i], self._shapes[i]) for i in places])
            for plan, places in zip(self._plans, self._places.values(), strict=True)
        ]
        # The pushes may point into `gradients`, which outlives them.
        pushes = zip(self._places, _native.sum_planned(gradients, True), strict=True)
        self._rows.write([PlannedWrite(name, push, rates.get(name)) for name, push in pushes])
