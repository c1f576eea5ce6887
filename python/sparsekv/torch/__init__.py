"""PyTorch modules whose tables live in a store.

bag = skt.EmbeddingBag(kv.create_sparse("emb", dim=16), mode="mean")
optimizer = skt.SparseOptimizer(model, dense=torch.optim.Adam(model.parameters()))
loss.backward()
optimizer.step()
"""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("sparsekv.torch needs PyTorch: pip install torch") from error

from sparsekv.torch._checkpoint import check_save, load_checkpoint, save_checkpoint
from sparsekv.torch._collection import EmbeddingBagCollection
from sparsekv.torch._distribute import distribute
from sparsekv.torch._distributed_optimizer import DistributedOptimizer
from sparsekv.torch._materialize import materialize
from sparsekv.torch._modules import Embedding, EmbeddingBag, share
from sparsekv.torch._optimizer import SparseOptimizer
from sparsekv.torch._pass_cache import PassCache
from sparsekv.torch._prefetch import prefetch

__all__ = [
    "DistributedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "PassCache",
    "SparseOptimizer",
    "check_save",
    "distribute",
    "load_checkpoint",
    "materialize",
    "prefetch",
    "save_checkpoint",
    "share",
]
