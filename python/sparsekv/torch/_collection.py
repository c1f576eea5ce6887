"""EmbeddingBagCollection, which pools many features' bags with one round trip to each store."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sparsekv._arrays import as_keys
from sparsekv._errors import ArgumentError, ArgumentTypeError
from sparsekv._rows import WEIGHTS, Read
from sparsekv._store import Store
from sparsekv._variables import Missing, SparseVariable
from sparsekv.torch._lookup import Bags, pool
from sparsekv.torch._modules import Mode, StoredModule, check_mode


def _split_jagged(jagged: Any) -> dict[str, tuple[Any, ...]]:
    """Returns the input, offsets and weights of each feature of a KeyedJaggedTensor."""
    if getattr(jagged, "inverse_indices_or_none", lambda: None)() is not None:
        raise ArgumentError("a KeyedJaggedTensor with inverse indices is not supported")
    names = jagged.keys()
    values, offsets = as_keys(jagged.values()), as_keys(jagged.offsets())
    weights = jagged.weights_or_none() if hasattr(jagged, "weights_or_none") else None
    if hasattr(jagged, "stride_per_key"):
        strides = jagged.stride_per_key()
    else:
        strides = [(len(offsets) - 1) // max(len(names), 1)] * len(names)
    if sum(strides) != len(offsets) - 1:
        raise ArgumentError(f"{len(offsets)} offsets do not fit the features {names}")
    features = {}
    first = 0
    for name, stride in zip(names, strides, strict=True):
        span = slice(offsets[first], offsets[first + stride])
        starts = offsets[first : first + stride] - span.start
        features[name] = values[span], starts, None if weights is None else weights[span]
        first += stride
    return features


def _as_arguments(feature: Any) -> Sequence[Any]:
    """Returns a feature as the arguments of EmbeddingBag.

    A list of tensors is such arguments too, not a 2-D input: a DataLoader turns tuples into lists.
    """
    of_arrays = isinstance(feature, list) and feature and hasattr(feature[0], "shape")
    return feature if of_arrays or isinstance(feature, tuple) else (feature,)


class EmbeddingBagCollection(StoredModule):
    """Pools the bags of many features, with one round trip to each store.

    Args:
        variables: Each feature's variable. Features may share one.
        mode: "sum", "mean" or "max", for all or by feature.
        padding_idx: A key that is left out of every bag.
        missing: What an unknown key reads as: its first value ("init") or "zeros".
        freeze: Gives the variables no gradients.
    """

    def __init__(
        self,
        variables: Mapping[str, SparseVariable],
        mode: Mode | Mapping[str, Mode] = "sum",
        *,
        padding_idx: int | None = None,
        missing: Missing = "init",
        freeze: bool = False,
    ) -> None:
        if not isinstance(variables, Mapping):
            raise ArgumentTypeError("variables must map each feature's name to its variable")
        super().__init__(variables.values(), padding_idx, missing, freeze)
        self.variables = dict(variables)
        modes = mode if isinstance(mode, Mapping) else dict.fromkeys(variables, mode)
        if modes.keys() != variables.keys():
            raise ArgumentError(f"mode names {list(modes)}, and the features are {list(variables)}")
        self.modes = {name: check_mode(each) for name, each in modes.items()}

    @torch.compiler.disable
    def forward(
        self, features: Any, *, show: Any = None, click: Any = None
    ) -> dict[str, torch.Tensor]:
        """Returns a (bags, dim) tensor for each of its features, and ignores any others.

        `features` is TorchRec's KeyedJaggedTensor, or maps each name to the arguments of
        EmbeddingBag: a 2-D tensor, or the tuple (input, offsets[, per_sample_weights]). `show` and
        `click`, one for each bag, go with the gradients to the click-through variables.
        """
        tallied = self._tallied_variables(show, click)
        jagged = not isinstance(features, Mapping)
        if jagged and not hasattr(features, "offsets"):
            raise ArgumentTypeError("features must be a dict or a KeyedJaggedTensor")
        given = _split_jagged(features) if jagged else features
        by_store: dict[Store, dict[str, Bags]] = defaultdict(dict)
        inputs, pooled = {}, {}
        for name, variable in self.variables.items():
            if name not in given:
                raise ArgumentError(f'the feature "{name}" is not among {list(given)}')
            arguments = _as_arguments(given[name])
            if len(arguments) > 3:
                raise ArgumentError(f'the feature "{name}" takes keys, offsets and weights at most')
            if (cached := self._cached(variable)) is not None:
                pooled[name] = cached.pool(
                    arguments, self.modes[name], False, *self._lookup_options(variable)
                )
            else:
                by_store[variable.store][name] = Bags.parse(*arguments).without(self.padding_idx)
            inputs[name] = features.values() if jagged else arguments[0]

        for store, bags in by_store.items():
            reads = [
                Read(self.variables[name].name, each.keys, missing=self.missing)
                for name, each in bags.items()
            ]
            for name, rows in zip(bags, store._rows.read(reads), strict=True):
                variable, mode = self.variables[name], self.modes[name]
                tallies = bags[name].tallies(show, click) if variable in tallied else {}
                destination = self._destination(variable)
                pooled[name] = pool(bags[name], rows[WEIGHTS], mode, destination, tallies)
        return {name: self._place(pooled[name], inputs[name]) for name in self.variables}

    def extra_repr(self) -> str:
        return "\n".join(f"{k}: {v!r}, mode={self.modes[k]!r}" for k, v in self.variables.items())
