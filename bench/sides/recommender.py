"""recommender KIND [SERVERS]: one side of bench/steps.py, which trains a model of 26 tables."""

import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import BoundsCheckMode
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

import sparsekv as skv
import sparsekv.torch as skt
import sparsekv.torchrec as skr
from bench.sides import orders

DIM = 16
SIZES = np.geomspace(10, 3_000_000, 26).round().astype(int).tolist()
NAMES = [f"feature{number}" for number in range(len(SIZES))]
ZIPF = 0.99
LR = 0.01
# With a smaller one, Adagrad's first step turns rounding errors into whole steps.
EPS = 1e-4
# So many that the rows of one cycle of batches cannot stay in the CPU's cache.
KEYS_PER_CYCLE = 8_000_000
# A tenth of the weights and of Adagrad's sums.
SPILLED_BUDGET = sum(SIZES) * DIM * 8 // 10


def configs() -> list[EmbeddingBagConfig]:
    return [
        EmbeddingBagConfig(name=name, embedding_dim=DIM, num_embeddings=size, feature_names=[name])
        for name, size in zip(NAMES, SIZES, strict=True)
    ]


def first_rows() -> Iterator[np.ndarray]:
    pattern = np.random.default_rng(0).uniform(-0.1, 0.1, (9973, DIM)).astype(np.float32)
    return (np.resize(pattern, (size, DIM)) for size in SIZES)


def draw_batches(examples: int, ids: int, keys: int = KEYS_PER_CYCLE) -> list[KeyedJaggedTensor]:
    """Popular ids lie all over each table, as hashed ids do."""
    rng, sizes = np.random.default_rng(1), np.array(SIZES)[:, None]
    lengths = torch.full([len(SIZES) * examples], ids)
    batches = []
    for _ in range(keys // (len(SIZES) * examples * ids)):
        mass = rng.random((len(SIZES), examples * ids)) * ((sizes + 1) ** (1 - ZIPF) - 1)
        ranks = ((mass + 1) ** (1 / (1 - ZIPF))).astype(np.int64)
        values = torch.from_numpy(ranks * 1_000_000_007 % sizes).flatten()
        batches.append(KeyedJaggedTensor(NAMES, values, lengths=lengths).sync())
        batches[-1].offsets()  # It keeps them, so no side's trial pays for them.
    return batches


def fused_collection() -> FusedEmbeddingBagCollection:
    settings = {"lr": LR, "eps": EPS, "bounds_check_mode": BoundsCheckMode.NONE}
    collection = FusedEmbeddingBagCollection(
        configs(),
        torch.optim.Adagrad,
        settings | {"stochastic_rounding": False},
        device=torch.device("cpu"),
    )
    for name, rows in zip(NAMES, first_rows(), strict=True):
        collection.embedding_bags[name].weight.data.copy_(torch.from_numpy(rows))
    return collection


def stored_collection(store: skv.Store) -> skr.EmbeddingBagCollection:
    optimizer = skv.Adagrad(lr=LR, eps=EPS)
    collection = skr.EmbeddingBagCollection(configs(), store=store, optimizer=optimizer)
    for name, rows in zip(NAMES, first_rows(), strict=True):
        store[name].assign(np.arange(len(rows)), rows)
    return collection


class Trainer:
    def __init__(self, kind: str, servers: str | None = None) -> None:
        self._optimizers: list[torch.optim.Optimizer] = []
        if kind == "fused":
            self._collection = fused_collection()
        else:
            store: skv.Store = skv.LargeScaleKV()
            if kind == "spilled":
                self._directory = tempfile.TemporaryDirectory()
                store = skv.LargeScaleKV(
                    self._directory.name, memory=SPILLED_BUDGET, durability="none"
                )
            if servers is not None:
                store = skv.Communicator(skv.connect(servers), "sync", rank=0, world_size=1)
                store.start()
            self._collection = stored_collection(store)
            self._variables = [store[name] for name in NAMES]
            self._optimizers.append(skt.SparseOptimizer(self._collection))
        torch.manual_seed(0)
        self._model = DLRM(self._collection, 13, [512, 256, 64, DIM], [512, 256, 1])
        dense = [*self._model.dense_arch.parameters(), *self._model.over_arch.parameters()]
        self._dense_optimizer = torch.optim.SGD(dense, LR)
        self._prefetched: Iterator[KeyedJaggedTensor] | None = None
        self._cycles: dict[tuple[int, int], list[KeyedJaggedTensor]] = {}

    def _work(self, work: str, examples: int, ids: int) -> tuple[Callable[[Any], Any], list[Any]]:
        """Returns a function that takes one step and gives the outputs, and its batches."""
        if (examples, ids) not in self._cycles:
            self._cycles[examples, ids] = draw_batches(examples, ids)
        batches: list[Any] = self._cycles[examples, ids]
        random = torch.Generator().manual_seed(2)
        gradient = torch.randn(examples, len(SIZES) * DIM, generator=random)
        dense = torch.rand(examples, 13, generator=random)
        clicks = torch.rand(examples, 1, generator=random).round()

        def finish(output: torch.Tensor) -> torch.Tensor:
            for optimizer in self._optimizers:
                optimizer.step()
                optimizer.zero_grad()
            return output.detach()

        def sparse_half(batch: KeyedJaggedTensor) -> torch.Tensor:
            pooled = self._collection(batch).values()
            pooled.backward(gradient)
            return finish(pooled)

        def separate_modules(batch: KeyedJaggedTensor) -> torch.Tensor:
            keys = batch.values().view(len(SIZES), examples, ids).unbind()
            modules = self._collection.embedding_bags.values()
            pooled = torch.cat([bag(its) for bag, its in zip(modules, keys, strict=True)], dim=1)
            pooled.backward(gradient)
            return finish(pooled)

        def whole(batch: KeyedJaggedTensor) -> torch.Tensor:
            logits = self._model(dense, batch)
            torch.nn.functional.binary_cross_entropy_with_logits(logits, clicks).backward()  # type: ignore[no-untyped-call]
            self._dense_optimizer.step()
            self._dense_optimizer.zero_grad()
            return finish(logits)

        return {"sparse": sparse_half, "modules": separate_modules, "whole": whole}[work], batches

    def check(self, work: str, examples: int, ids: int, path: str) -> None:
        """Saves the outputs of three passes over two batches. Later passes show the updates."""
        torch.set_num_threads(1)
        step, batches = self._work(work, examples, ids)
        np.save(path, [step(batch).numpy() for batch in batches[:2] * 3])

    def trial(self, work: str, examples: int, ids: int, threads: int) -> float:
        """Returns thousands of examples a second."""
        torch.set_num_threads(threads)
        step, batches = self._work(work, examples, ids)
        return orders.steps_per_second(step, itertools.cycle(batches)) * examples / 1000

    def trial_with_prefetch(self, examples: int, threads: int) -> float:
        """As `trial`, for whole steps. It includes the disk's work that they leave unfinished."""
        torch.set_num_threads(threads)
        step, _ = self._work("whole", examples, 1)
        if self._prefetched is None:
            # No batch repeats until memory has long forgotten its rows.
            self._prefetched = iter(
                skt.prefetch(
                    itertools.cycle(draw_batches(examples, 1, 6 * KEYS_PER_CYCLE)),
                    lambda batch: dict(
                        zip(self._variables, batch.values().view(len(NAMES), -1), strict=True)
                    ),
                )
            )
            for batch in itertools.islice(self._prefetched, 150):
                step(batch)
        start = time.perf_counter()
        for batch in itertools.islice(self._prefetched, steps := 50):
            step(batch)
        return steps * examples / 1000 / (time.perf_counter() - start + orders.wait_until_idle())


def main() -> None:
    answers = orders.take_standard_output()
    trainer = Trainer(*sys.argv[1:])
    functions = trainer.check, trainer.trial, trainer.trial_with_prefetch
    orders.serve({function.__name__: function for function in functions}, answers)


if __name__ == "__main__":
    main()
