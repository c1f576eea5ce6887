"""Ordinary modules, which `materialize` uses where nn.Embedding cannot hold a table's keys."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from sparsekv.torch._bags import bags_by_feature


class KeyedEmbedding(nn.Module):
    """An embedding, or a bag if it has a `mode`, whose row i belongs to the key sorted_keys[i].

    `weight` has one more row, of zeros. Unknown keys read that row if `reads_zeros`, and otherwise
    raise an IndexError.
    """

    sorted_keys: torch.Tensor

    def __init__(
        self, keys: torch.Tensor, weight: nn.Parameter, padding: int | None, reads_zeros: bool
    ) -> None:
        super().__init__()
        self.weight = weight
        # The last key is repeated for the row of zeros, so that an empty table has one too.
        last = keys[-1:] if len(keys) else keys.new_zeros(1)
        self.register_buffer("sorted_keys", torch.cat([keys, last]).to(weight.device))
        self.reads_zeros = reads_zeros
        self.padding_idx = None if padding is None else int(torch.searchsorted(keys, padding))
        self.embedding_dim = weight.shape[1]
        self.mode: str | None = None
        self.include_last_offset = False

    def places_of(self, keys: torch.Tensor) -> torch.Tensor:
        """Returns each key's row of `weight`."""
        keys, count = keys.to(self.sorted_keys), self.sorted_keys.shape[0] - 1
        # A binary search, written out since ONNX has no searchsorted.
        places, step = torch.zeros_like(keys), 1
        while 2 * step < count:
            step *= 2
        while step > 0 and count > 0:
            further = (places + step).clamp(max=count - 1)
            places = torch.where(self.sorted_keys[further] <= keys, further, places)
            step //= 2
        found = (self.sorted_keys[places] == keys) & (places < count)
        in_graph = torch.compiler.is_compiling() or torch._C._get_tracing_state() is not None
        if not (self.reads_zeros or in_graph or bool(found.all())):
            raise IndexError(
                f"the key {int(keys[~found][0])} had no row when the model was materialized; to"
                ' read such keys as zeros, use materialize(model, missing="zeros")'
            )
        # In an exported graph, a place beyond the last row is what raises.
        return torch.where(found, places, count if self.reads_zeros else count + 1)

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
        *,
        show: Any = None,
        click: Any = None,
    ) -> torch.Tensor:
        if self.mode is None:
            return functional.embedding(self.places_of(input), self.weight, self.padding_idx)
        return self.pool(input, offsets, per_sample_weights, self.include_last_offset, self.mode)

    def pool(
        self,
        keys: torch.Tensor,
        offsets: torch.Tensor | None,
        weights: torch.Tensor | None,
        include_last_offset: bool,
        mode: str,
    ) -> torch.Tensor:
        places = self.places_of(keys)
        return functional.embedding_bag(
            places,
            self.weight,
            None if offsets is None else offsets.to(places),
            mode=mode,
            per_sample_weights=None if weights is None else weights.to(self.weight),
            include_last_offset=include_last_offset and offsets is not None,
            padding_idx=self.padding_idx,
        )


class KeyedBagCollection(nn.Module):
    """An EmbeddingBagCollection whose tables have become KeyedEmbedding modules."""

    tables: nn.Module
    modes: dict[str, str]
    is_weighted: bool | None
    _table_names: dict[str, str]

    def forward(
        self, features: Any, *, show: Any = None, click: Any = None
    ) -> dict[str, torch.Tensor]:
        bags = bags_by_feature(features, list(self.modes), self.is_weighted)
        return {
            name: getattr(self.tables, self._table_names[name]).pool(
                *bags[name].as_pytorch_takes(torch.as_tensor), mode
            )
            for name, mode in self.modes.items()
        }
