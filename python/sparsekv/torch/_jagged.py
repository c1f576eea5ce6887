"""Pools a KeyedJaggedTensor's features straight into one matrix.

With small batches, Python's work for each feature is half of a step. So this passes the batch to
the native module whole. It takes only the usual case, and leaves the rest to look_up_all.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from sparsekv import _caches, _native
from sparsekv._arrays import Floats, Keys, as_floats
from sparsekv._errors import ArgumentError
from sparsekv.torch._autograd import as_matrix, wanted_inputs
from sparsekv.torch._bags import BagArguments, keys_of
from sparsekv.torch._lookup import Lookup, Request
from sparsekv.torch._modules import EmbeddingBag, is_traced
from sparsekv.torch._table import StoredWeight, Table


class _Pulled(NamedTuple):
    keys: Keys
    offsets: Keys
    weights: Floats | None
    trained: "list[tuple[Table, _native.VariablePlan, list[_native.JaggedLookup]]]"

    def record_by_key(self, table: Table, lookup: "_native.JaggedLookup", grad: Floats) -> None:
        feature, _, mean = lookup
        offsets = self.offsets[feature * len(grad) : (feature + 1) * len(grad) + 1]
        weights = None if self.weights is None else torch.from_numpy(self.weights)
        bags = BagArguments(self.keys, offsets, weights, "window")
        request = Request(table, None, bags, "mean" if mean else "sum", None, "init")
        table.gradients.add(Lookup(request, None, None).push(grad, None))


class _ToTables(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pulled: _Pulled, outputs: Floats, *anchors: torch.Tensor) -> torch.Tensor:
        ctx.pulled = pulled
        return torch.from_numpy(outputs)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, ...]:
        matrix, pulled, tables, plans = as_matrix(grad), ctx.pulled, [], []
        for (table, plan, lookups), wanted in zip(pulled.trained, wanted_inputs(ctx), strict=True):
            if wanted and table.gradients.any():  # See Batch.record.
                for lookup in lookups:
                    pulled.record_by_key(table, lookup, matrix[:, lookup[1] :][:, : plan.dim])
            elif wanted:
                tables.append(table)
                plans.append((plan, lookups))
        for table, push in zip(tables, _native.sum_jagged(plans, matrix), strict=True):
            table.gradients.add(push)
        return (None,) * (2 + len(pulled.trained))


def _is_usual(jagged: Any, weights: torch.Tensor | None) -> bool:
    values = jagged.values()
    if torch.compiler.is_compiling() or is_traced(values) or jagged.variable_stride_per_key():
        return False
    return (
        bool(values.is_cpu) and values.dim() == 1 and (weights is None or not weights.requires_grad)
    )


def pool_jagged(
    outputs: Sequence[tuple[EmbeddingBag, str, int]], jagged: Any, weighted: bool
) -> torch.Tensor | None:
    """Returns the outputs side by side, or None for any case but the usual one, errors included.

    Each output has its module, its feature and its width.
    """
    given_weights = jagged.weights() if weighted else None
    if not outputs or not _is_usual(jagged, given_weights):
        return None
    features = {name: index for index, name in enumerate(jagged.keys())}
    store, column = outputs[0][0]._table.variable._store, 0
    variables: dict[Table, _native.JaggedVariable] = {}
    modules: dict[Table, EmbeddingBag] = {}
    for module, feature, dim in outputs:
        table, like, mode = module._table, module._like, module.mode
        if (
            (mode != "sum" and (mode != "mean" or weighted))
            or feature not in features
            or module.padding_idx is not None
            or module.missing not in ("init", "zeros")
            or not like.is_cpu
            or like.dtype is not torch.float32
            or type(module._parameters["weight"]) is not StoredWeight
            or table.gradients.cached is not None
            or table.variable._store is not store
            or modules.setdefault(table, module) is not module
        ):
            return None
        name = table.variable._name
        table.copies.check()
        _caches.write_back_kept(store, name)
        variable = variables.setdefault(table, (name, module.missing == "zeros", dim, []))
        variable[3].insert(0, (features[feature], column, mode == "mean"))  # In Batch's order.
        column += dim

    keys, offsets = keys_of(jagged.values()), keys_of(jagged.offsets())
    weights = None if given_weights is None else as_floats(given_weights, "the weights")
    if offsets.size != len(features) * jagged.stride() + 1:
        return None
    pooled = np.empty((jagged.stride(), column), np.float32)
    training = torch.is_grad_enabled()
    try:
        plans = store._native.pull_jagged(
            keys, offsets, weights, [*variables.values()], pooled, training
        )
    except ArgumentError:
        return None
    if plans is None:
        return None
    trained = [
        (table, plan, variable[3])
        for (table, variable), plan in zip(variables.items(), plans, strict=True)
        if training and modules[table]._trained
    ]
    if not trained:
        return torch.from_numpy(pooled)
    # Copied, since the caller may change the batch before the backward pass.
    pulled = _Pulled(
        keys.copy(), offsets.copy(), None if weights is None else weights.copy(), trained
    )
    anchors = [modules[table]._parameters["weight"] for table, _, _ in trained]
    output: torch.Tensor = _ToTables.apply(pulled, pooled, *anchors)
    return output
