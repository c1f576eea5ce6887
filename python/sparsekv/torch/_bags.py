"""The ways in which callers describe bags of keys, and the one form that pooling takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from sparsekv._arrays import Keys, as_keys
from sparsekv._errors import ArgumentError, ArgumentTypeError
from sparsekv._plans import Layout, bounds_of


def keys_of(given: Any) -> Keys:
    """Does what as_keys does, in less time for the tensors that most callers pass."""
    return as_keys(_as_array_if_plain(given))


def _as_array_if_plain(given: Any) -> Any:
    plain = type(given) is torch.Tensor and given.dtype is torch.int64 and given.is_cpu
    return given.numpy() if plain else given


class BagArguments(NamedTuple):
    """The arguments of nn.EmbeddingBag.forward, unchecked."""

    keys: Any
    offsets: Any = None
    weights: torch.Tensor | None = None
    layout: Layout = "starts"

    def as_pytorch_takes(
        self, convert: Callable[[Any], torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None, bool]:
        """Returns the input, offsets, per_sample_weights and include_last_offset for PyTorch."""
        keys, weights = convert(self.keys), self.weights
        if self.offsets is None:
            return keys, None, weights, False
        offsets = convert(self.offsets)
        if self.layout == "window":
            places = torch.arange(offsets[0], offsets[-1], device=keys.device)  # type: ignore[call-overload]
            keys, offsets = keys[places], offsets - offsets[0]
            weights = None if weights is None else weights[places]
        return keys, offsets, weights, self.layout != "starts"


@dataclass(slots=True)
class Bags:
    """Bag i has the keys from bounds[i] up to bounds[i + 1]. Neither array is the caller's."""

    keys: Keys
    bounds: Keys
    weights: torch.Tensor | None

    @classmethod
    def parse(cls, arguments: BagArguments, padding: int | None) -> "Bags":
        """Checks the arguments, and leaves the padding key out of every bag."""
        keys, offsets, weights = keys_of(arguments.keys), arguments.offsets, arguments.weights
        if weights is not None and tuple(weights.shape) != keys.shape:
            raise ArgumentError(
                f"per_sample_weights has the shape {tuple(weights.shape)}, and input {keys.shape}"
            )
        offsets = None if offsets is None else keys_of(offsets)
        bounds, covered = bounds_of(keys, offsets, arguments.layout)
        weights = None if weights is None else weights.reshape(-1)[covered]
        bags = cls(keys.flatten() if offsets is None else keys[covered].copy(), bounds, weights)
        return bags if padding is None else bags._without(padding)

    def _without(self, padding: int) -> "Bags":
        kept = self.keys != padding
        kept_before = np.concatenate([[0], np.cumsum(kept)])
        weights = None if self.weights is None else self.weights[torch.from_numpy(kept)]
        return Bags(self.keys[kept], kept_before[self.bounds], weights)


def split_jagged(jagged: Any, weighted: bool) -> dict[str, BagArguments]:
    """Returns the bags of each feature of TorchRec's KeyedJaggedTensor."""
    names, values, offsets = jagged.keys(), jagged.values(), jagged.offsets()
    if isinstance(values, torch.Tensor) and values.dtype == torch.int32:
        values = values.long()  # Otherwise each feature would convert the keys of all.
    if not torch.compiler.is_compiling() and torch._C._get_tracing_state() is None:
        # An array is sliced in a tenth of a tensor's time.
        values, offsets = _as_array_if_plain(values), _as_array_if_plain(offsets)
    weights = jagged.weights() if weighted else None
    if hasattr(jagged, "stride_per_key"):
        strides = jagged.stride_per_key()
    else:
        strides = [(len(offsets) - 1) // max(len(names), 1)] * len(names)
    if sum(strides) != len(offsets) - 1:
        raise ArgumentError(f"{len(offsets)} offsets do not fit the features {names}")
    features = {}
    first = 0
    for name, stride in zip(names, strides, strict=True):
        features[name] = BagArguments(
            values, offsets[first : first + stride + 1], weights, "window"
        )
        first += stride
    return features


def _split_features(features: Any, is_weighted: bool | None) -> Mapping[str, Any]:
    if isinstance(features, Mapping):
        return features
    if not hasattr(features, "offsets"):
        raise ArgumentTypeError("features must be a dict or a KeyedJaggedTensor")
    if (
        hasattr(features, "inverse_indices_or_none")
        and features.inverse_indices_or_none() is not None
    ):
        raise ArgumentError("a KeyedJaggedTensor with inverse indices needs sparsekv.torchrec")
    if is_weighted is None and features.weights_or_none() is not None:
        raise ArgumentError(
            "the KeyedJaggedTensor has weights, which may be meant for other tables; give the"
            " collection is_weighted=True to apply them, or is_weighted=False to ignore them"
        )
    return split_jagged(features, bool(is_weighted))


def bags_by_feature(
    features: Any, names: list[str], is_weighted: bool | None
) -> dict[str, BagArguments]:
    """Returns the bags of these features, from the argument of EmbeddingBagCollection.forward."""
    given, bags = _split_features(features, is_weighted), {}
    for name in names:
        if name not in given:
            raise ArgumentError(f'the feature "{name}" is not among {list(given)}')
        feature = given[name]
        # A list of tensors is arguments too, not a 2-D input: a DataLoader turns tuples into lists.
        of_arrays = isinstance(feature, list) and feature and hasattr(feature[0], "shape")
        if isinstance(feature, BagArguments):
            bags[name] = feature
        elif not of_arrays and not isinstance(feature, tuple):
            bags[name] = BagArguments(feature)
        elif len(feature) <= 3:
            bags[name] = BagArguments(*feature)
        else:
            raise ArgumentError(f'the feature "{name}" takes keys, offsets and weights at most')
    return bags
