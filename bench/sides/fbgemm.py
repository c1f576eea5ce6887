"""FBGEMM's table for CPUs, whose backward pass also takes the optimizer's step."""

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tables
from fbgemm_gpu.split_embedding_configs import EmbOptimType

from bench.sides import work
from bench.sides.pytorch import ModuleTable, fill


class Bags(ModuleTable):
    def __init__(self, dim: int) -> None:
        module = tables.SplitTableBatchedEmbeddingBagsCodegen(
            [(work.ROWS, dim, tables.EmbeddingLocation.HOST, tables.ComputeDevice.CPU)],
            optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=work.LR,
            eps=work.EPS,
            bounds_check_mode=tables.BoundsCheckMode.NONE,
            stochastic_rounding=False,
        )
        fill(module.split_embedding_weights()[0])
        super().__init__(module, None, dim)
        self._offsets = torch.arange(0, work.BATCH + 1, work.BAG)

    def prepare(self, keys: np.ndarray) -> tuple[torch.Tensor, ...]:
        return torch.from_numpy(keys), self._offsets
