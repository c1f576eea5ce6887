"""TorchRec's collections, with their tables in a store.

ebc = skr.EmbeddingBagCollection(tables, store=kv, optimizer=skv.RowwiseAdagrad(lr=0.05))
model = DLRM(ebc, ...)
optimizer = skt.SparseOptimizer(model, dense=torch.optim.Adam(model.parameters()))
"""

try:
    import torchrec  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torchrec":
        raise
    raise ModuleNotFoundError(
        "sparsekv.torchrec needs TorchRec, and the versions of FBGEMM and PyTorch that match it:"
        " pip install torchrec. sparsekv.torch.EmbeddingBagCollection needs only PyTorch",
        name="torchrec",
    ) from error

from sparsekv.torchrec._collections import EmbeddingBagCollection, EmbeddingCollection

__all__ = ["EmbeddingBagCollection", "EmbeddingCollection"]
