"""A training step beside nn.Embedding's. docs/performance.md has the method and latest figures."""

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch

import sparsekv as skv
import sparsekv.torch as skt

ROWS = 10_000_000
BATCH = 4096
ROUNDS = 5
FLOOR = 1.5

Step = Callable[[torch.Tensor], None]


def training_step(module: torch.nn.Module, optimizer: torch.optim.Optimizer, dim: int) -> Step:
    grad = torch.randn(BATCH, dim, generator=torch.Generator().manual_seed(1))

    def step(keys: torch.Tensor) -> None:
        module(keys).backward(grad)
        optimizer.step()
        optimizer.zero_grad()

    return step


def million_keys_a_second(step: Step, batches: Iterator[torch.Tensor]) -> float:
    start, steps = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < 1:
        step(next(batches))
        steps += 1
    return steps * BATCH / seconds / 1e6


def compare(dim: int) -> bool:
    theirs = torch.nn.Embedding(ROWS, dim, sparse=True)
    with skv.LargeScaleKV() as kv:
        table = kv.create_sparse("emb", dim, optimizer=skv.Adagrad(lr=0.1))
        ours = skt.Embedding.from_pretrained(table, theirs.weight, freeze=False)
        sides = {
            "sparsekv": training_step(ours, skt.SparseOptimizer(ours), dim),
            "nn.Embedding": training_step(
                theirs, torch.optim.Adagrad(theirs.parameters(), 0.1), dim
            ),
        }
        batches = torch.randint(ROWS, (2048, BATCH))
        for keys, step in itertools.product(batches[:20], sides.values()):
            step(keys)
        torch.testing.assert_close(ours(batches[:20]), theirs(batches[:20]))

        rates: dict[str, list[float]] = {name: [] for name in sides}
        endless = itertools.cycle(batches)
        for _, name in itertools.product(range(ROUNDS), sides):
            rates[name].append(million_keys_a_second(sides[name], endless))

    print(f"\nForward, backward and step, dim {dim}")
    for name, each in rates.items():
        print(
            f"  {name:14}{statistics.median(each):.2f} ({min(each):.2f}-{max(each):.2f}) M keys/s"
        )
    ratio = statistics.median(rates["sparsekv"]) / statistics.median(rates["nn.Embedding"])
    print(f"  ratio {ratio:.2f}, target {FLOOR}{'' if ratio >= FLOOR else ': MISSED'}")
    return ratio >= FLOOR


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.sparse.check_sparse_tensor_invariants.disable()
    met = [compare(dim) for dim in (16, 64)]
    sys.exit(0 if all(met) else 1)
