"""PyTorch's nn.EmbeddingBag, and the training step for every side that is a PyTorch module."""

import numpy as np
import torch

from bench.sides import work


class ModuleTable:
    def __init__(self, module: torch.nn.Module, optimizer: torch.optim.Optimizer | None, dim: int):
        self._module, self._optimizer = module, optimizer
        self._gradients = torch.from_numpy(work.gradients(work.BATCH // work.BAG, dim))

    def prepare(self, keys: np.ndarray) -> tuple[torch.Tensor, ...]:
        return (torch.from_numpy(keys).view(-1, work.BAG),)

    def step(self, batch: tuple[torch.Tensor, ...]) -> torch.Tensor:
        pooled = self._module(*batch)
        pooled.backward(self._gradients)
        if self._optimizer is not None:
            self._optimizer.step()
            self._optimizer.zero_grad()
        return pooled.detach()

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)


def fill(matrix: torch.Tensor) -> torch.Tensor:
    for keys, rows in work.first_rows(matrix.shape[1]):
        matrix[keys[0] : keys[-1] + 1] = torch.from_numpy(rows)
    return matrix


class Bags(ModuleTable):
    def __init__(self, dim: int) -> None:
        torch.sparse.check_sparse_tensor_invariants.disable()
        weights = fill(torch.empty(work.ROWS, dim))
        module = torch.nn.EmbeddingBag.from_pretrained(weights, False, mode="sum", sparse=True)
        optimizer = torch.optim.Adagrad(module.parameters(), work.LR, eps=work.EPS)
        super().__init__(module, optimizer, dim)
