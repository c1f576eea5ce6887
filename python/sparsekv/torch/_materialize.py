"""Copies a model with stored tables into an ordinary one."""

import dataclasses
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from sparsekv._errors import ArgumentTypeError
from sparsekv._rows import WEIGHTS, reads_zeros
from sparsekv._variables import Missing
from sparsekv.torch._collection import EmbeddingBagCollection
from sparsekv.torch._distributed_optimizer import LoadHook
from sparsekv.torch._modules import Embedding, EmbeddingBag, share
from sparsekv.torch._plain import KeyedBagCollection, KeyedEmbedding
from sparsekv.torch._stored_module import StoredModule
from sparsekv.torch._table_view import TableView
from sparsekv.torch._translate import torchrec_support

_Model = TypeVar("_Model", bound=nn.Module)

# What every module has, such as its hooks. A materialized module keeps these.
_BASE_ATTRIBUTES = set(vars(nn.Module()))
_STORED_ATTRIBUTES = ("_table", "_like", "_trained", "missing")


@dataclasses.dataclass
class _Rows:
    """A table's rows. If `keys` is None, key i has row i. Otherwise a row of zeros follows."""

    keys: torch.Tensor | None
    weight: nn.Parameter


def _copy_rows(view: TableView, module: StoredModule, unknown_reads_zeros: bool) -> _Rows:
    stats = view.stats()
    present, rows = view.sorted_rows(stats, [WEIGHTS])
    keys = np.union1d(present, np.arange(view.size or 0))
    if view.padding is not None:
        keys = np.union1d(keys, np.array([view.padding], np.int64))
    matrix = torch.from_numpy(view.with_absent(stats, keys, present, rows)[WEIGHTS])
    # nn.Embedding cannot read other keys as zeros, and does not take `show` and `click`.
    fits = len(keys) == view.size and not unknown_reads_zeros and not stats.spec.accessor
    if not fits:
        matrix = nn.functional.pad(matrix, (0, 0, 0, 1))
    weight = nn.Parameter(matrix.to(module._like), requires_grad=not module.freeze)
    return _Rows(None if fits else torch.from_numpy(keys), weight)


def _plain_like(module: StoredModule, rows: _Rows, unknown_reads_zeros: bool) -> nn.Module:
    plain: nn.Module
    if rows.keys is not None:
        plain = KeyedEmbedding(rows.keys, rows.weight, module.padding_idx, unknown_reads_zeros)
    else:
        kind = nn.EmbeddingBag if isinstance(module, EmbeddingBag) else nn.Embedding
        count, dim = rows.weight.shape
        plain = kind(count, dim, padding_idx=module.padding_idx, device="meta")
        plain.weight = rows.weight
    if isinstance(module, EmbeddingBag):
        vars(plain).update(mode=module.mode, include_last_offset=module.include_last_offset)
    return plain


def _become(module: nn.Module, plain: nn.Module) -> None:
    """Changes the module in place, so that it keeps its hooks and its places in the model."""
    module.__class__ = type(plain)
    for name in _STORED_ATTRIBUTES:
        del vars(module)[name]
    vars(module).update({k: v for k, v in vars(plain).items() if k not in _BASE_ATTRIBUTES})
    module._parameters.update(plain._parameters)
    module._buffers.update(plain._buffers)


def materialize(model: _Model, *, missing: Missing | None = None) -> _Model:
    """Returns an ordinary copy of the model, which needs no store. torch.export and ONNX take it.

    It has the same outputs for the keys that have rows or lie below `num_embeddings`. A table with
    no other keys becomes PyTorch's own module. All rows must fit in memory.

    Args:
        model: It is not changed.
        missing: With "zeros", other keys read as zeros, and with "init" they raise an IndexError.
            The default is each module's own `missing`.
    """
    copy = share(model)
    copied: dict[tuple[TableView, bool], _Rows] = {}  # Tied weights stay tied.
    for path, module in copy.named_modules():
        hooks = module._load_state_dict_post_hooks
        for key in [key for key, hook in hooks.items() if isinstance(hook, LoadHook)]:
            del hooks[key]
        if type(module) is EmbeddingBagCollection:
            module.__class__ = KeyedBagCollection  # type: ignore[assignment]
        elif type(module) is Embedding or type(module) is EmbeddingBag:
            view, zeros = module._view(), reads_zeros(missing or module.missing)
            if (view, zeros) not in copied:
                copied[view, zeros] = _copy_rows(view, module, zeros)
            _become(module, _plain_like(module, copied[view, zeros], zeros))
        elif isinstance(module, StoredModule | EmbeddingBagCollection):
            raise ArgumentTypeError(
                f"{path or 'the model'} is a {type(module).__name__}, whose own methods a plain"
                " module would lack; give it the stored module as a child, in place of a base class"
            )
    if (torchrec := torchrec_support()) is not None:
        torchrec.restore_collections(copy)
    return copy
