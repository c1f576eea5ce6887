"""sparsekv, through its PyTorch module and through NumPy."""

import numpy as np

import sparsekv as skv
import sparsekv.torch as skt
from bench.sides import work
from bench.sides.pytorch import ModuleTable


def filled(dim: int, optimizer: skv.Optimizer) -> skv.SparseVariable:
    variable = skv.LargeScaleKV().create_sparse("emb", dim, optimizer=optimizer)
    for keys, rows in work.first_rows(dim):
        variable.assign(keys, rows)
    return variable


class Bags(ModuleTable):
    rule: type[skv.Adagrad | skv.RowwiseAdagrad] = skv.Adagrad

    def __init__(self, dim: int) -> None:
        module = skt.EmbeddingBag(filled(dim, self.rule(lr=work.LR, eps=work.EPS)), mode="sum")
        super().__init__(module, skt.SparseOptimizer(module), dim)


class RowwiseBags(Bags):
    rule = skv.RowwiseAdagrad


class Rows:
    def __init__(self, dim: int) -> None:
        self._variable = filled(dim, skv.RowwiseAdagrad(lr=work.LR, eps=work.EPS))
        self._gradients = work.gradients(work.BATCH, dim)

    def prepare(self, keys: np.ndarray) -> np.ndarray:
        return keys

    def step(self, batch: np.ndarray) -> np.ndarray:
        rows = self._variable.pull(batch)
        self._variable.push(batch, self._gradients)
        return rows

    def use_threads(self, count: int) -> None:
        """Does nothing, since sparsekv runs a call on its caller's thread."""
