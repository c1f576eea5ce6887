"""What `distribute` and `materialize` do with TorchRec's collections and optimizers."""

import copy
from typing import Any

import torch
import torchrec
from torch import nn
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper

from sparsekv._spec import Initializer
from sparsekv.torch._stored_module import StoredModule
from sparsekv.torchrec._collections import EmbeddingBagCollection, EmbeddingCollection
from sparsekv.torchrec._configs import initializer_of


def optimizers_in(optimizer: Any) -> list[Any]:
    """Returns the optimizers inside those of TorchRec's wrappers that only pass calls on."""
    if type(optimizer) is CombinedOptimizer:
        return [inner for _, each in optimizer.optimizers for inner in optimizers_in(each)]
    if type(optimizer) is KeyedOptimizerWrapper:
        return optimizers_in(optimizer._optimizer)
    return [optimizer]


def _tables_of(module: Any) -> list[tuple[Any, Any]]:
    """Returns each table's config and module, if this is one of TorchRec's collections."""
    if isinstance(module, torchrec.EmbeddingBagCollection):
        return [(c, module.embedding_bags[c.name]) for c in module.embedding_bag_configs()]
    if isinstance(module, torchrec.EmbeddingCollection):
        return [(c, module.embeddings[c.name]) for c in module.embedding_configs()]
    return []


def initializers_of(model: nn.Module) -> dict[nn.Parameter, Initializer]:
    """Returns the initializers of the collections' tables that are on the meta device."""
    return {
        table.weight: initializer_of(config, "Build this collection on a real device")
        for module in model.modules()
        for config, table in _tables_of(module)
        if table.weight.is_meta
    }


def convert_collections(model: nn.Module) -> None:
    """Turns TorchRec's collections into ours, once their tables are stored.

    A subclass keeps its own forward, which works on stored tables with a round trip for each.
    """
    modules: list[Any] = list(model.modules())
    for module in modules:
        tables = _tables_of(module)
        if not (stored := [table for _, table in tables if isinstance(table, StoredModule)]):
            continue
        if type(module) is torchrec.EmbeddingBagCollection:
            module.__class__ = EmbeddingBagCollection
        elif type(module) is torchrec.EmbeddingCollection:
            module.__class__ = EmbeddingCollection
        else:
            continue
        module._start([config for config, _ in tables], None)
        module._device = stored[0].weight.device


def _blank_like(module: Any) -> Any:
    """Returns TorchRec's collection with the same settings, on the meta device."""
    configs, meta = [copy.copy(config) for config in module._configs], torch.device("meta")
    if isinstance(module, EmbeddingBagCollection):
        return torchrec.EmbeddingBagCollection(configs, module.is_weighted(), meta)
    # This constructor calls init_fn even on the meta device, where it may fail.
    for config in configs:
        config.init_fn = None
    blank = torchrec.EmbeddingCollection(configs, meta, module.need_indices())
    for config, original in zip(configs, module._configs, strict=True):
        config.init_fn = original.init_fn
    return blank


def restore_collections(model: nn.Module) -> None:
    """Turns our collections into TorchRec's, once their tables are plain."""
    for module in model.modules():
        if type(module) in (EmbeddingBagCollection, EmbeddingCollection):
            blank, attributes = _blank_like(module), vars(module)
            for name in ("_configs", "_outputs", "_fused"):
                del attributes[name]
            module.__class__ = type(blank)
            attributes.update(vars(blank) | attributes)
