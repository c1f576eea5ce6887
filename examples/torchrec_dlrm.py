"""TorchRec's own DLRM, with tables of a billion keys each in a store. It makes up its data.

python examples/torchrec_dlrm.py [--servers HOST:PORT,...]
"""

import argparse

import torch
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

import sparsekv as skv
import sparsekv.torch as skt
import sparsekv.torchrec as skr

parser = argparse.ArgumentParser()
parser.add_argument("--servers", help="without it, the store is in this process")
arguments = parser.parse_args()
torch.manual_seed(0)


def batch(size=256):
    """A user clicks on an item if both have even numbers, or both have odd ones."""
    users, items = torch.randint(50, (2, size))
    features = KeyedJaggedTensor(
        keys=["user", "item"],
        values=torch.cat([users, items]) * 19_999_999,
        lengths=torch.ones(2 * size, dtype=torch.int64),
    )
    return torch.rand(size, 4), features, (users % 2 == items % 2).float()


kv = skv.connect(arguments.servers) if arguments.servers else skv.LargeScaleKV()
tables = [
    EmbeddingBagConfig(name=name, embedding_dim=16, num_embeddings=10**9)
    for name in ("user", "item")
]
# With TorchRec alone, this line is torchrec.EmbeddingBagCollection(tables), and takes 128 GB.
collection = skr.EmbeddingBagCollection(tables, store=kv, optimizer=skv.RowwiseAdagrad(lr=0.1))
model = DLRM(collection, 4, dense_arch_layer_sizes=[16], over_arch_layer_sizes=[32, 1])
optimizer = skt.SparseOptimizer(model, dense=torch.optim.Adam(model.parameters(), lr=0.01))

for step in range(101):
    dense, features, clicks = batch()
    logits = model(dense, features).squeeze(1)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, clicks)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 25 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
print(f"rows in the store: {len(kv['user']) + len(kv['item'])}")
kv.close()
