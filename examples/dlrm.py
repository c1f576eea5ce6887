"""A DLRM-style click model on a Criteo-format file.

    python examples/dlrm.py day_0.tsv [--dir data --memory 8GiB | --servers ps0:7070,ps1:7070]

A line has a label, 13 integers and 26 categories, separated by tabs. Any but the label may be
empty. Each category has a table that grows as new values appear, so no vocabulary is built. Every
tenth line is held out.
"""

import argparse
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import sparsekv as skv
import sparsekv.torch as skt

INTEGERS = 13
CATEGORIES = [f"C{number}" for number in range(1, 27)]


class Batch(NamedTuple):
    labels: torch.Tensor
    integers: torch.Tensor
    keys: dict[str, torch.Tensor]


def read_lines(path: str, held_out: bool) -> Iterator[tuple[list[float], list[str]]]:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if not line.strip() or (number % 10 == 0) != held_out:
                continue
            fields = [field.strip() for field in line.split("\t")]
            try:
                if len(fields) != 1 + INTEGERS + len(CATEGORIES) or fields[0] not in ("0", "1"):
                    raise ValueError("expected 40 tab-separated fields, the first 0 or 1")
                numbers = [float(field or 0) for field in fields[: 1 + INTEGERS]]
            except ValueError as error:
                raise SystemExit(f"{path}, line {number}: {error}") from None
            yield numbers, fields[1 + INTEGERS :]


def read_batches(path: str, size: int, held_out: bool) -> Iterator[Batch]:
    lines = read_lines(path, held_out)
    while chunk := list(itertools.islice(lines, size)):
        numbers = torch.tensor([numbers for numbers, _ in chunk])
        keys = torch.from_numpy(skv.hash_keys([categories for _, categories in chunk]))
        bags = dict(zip(CATEGORIES, keys.split(1, dim=1), strict=True))
        yield Batch(numbers[:, 0], numbers[:, 1:].clamp(min=0).log1p(), bags)


class DLRM(nn.Module):
    def __init__(self, tables: dict[str, skv.SparseVariable], dim: int) -> None:
        super().__init__()
        self.bags = skt.EmbeddingBagCollection(tables)
        self.bottom = nn.Sequential(nn.Linear(INTEGERS, 64), nn.ReLU(), nn.Linear(64, dim))
        self.pairs = torch.triu_indices(len(tables) + 1, len(tables) + 1, offset=1)
        self.top = nn.Sequential(
            nn.Linear(dim + self.pairs.shape[1], 128), nn.ReLU(), nn.Linear(128, 1)
        )

    def forward(self, batch: Batch) -> torch.Tensor:
        dense = self.bottom(batch.integers)
        vectors = torch.stack([dense, *self.bags(batch.keys).values()], dim=1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], dim=1)).squeeze(1)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a DLRM-style click model")
    parser.add_argument("file")
    parser.add_argument("--servers", help="host:port,host:port (default: a store in this process)")
    parser.add_argument("--dir", help="where the store in this process spills and persists")
    parser.add_argument("--memory", help="its memory budget")
    parser.add_argument("--dim", type=int, default=16)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=1)
    args = parser.parse_args()
    torch.manual_seed(0)

    kv = (
        skv.connect(args.servers)
        if args.servers
        else skv.LargeScaleKV(args.dir, memory=args.memory)
    )
    optimizer = skv.RowwiseAdagrad(lr=0.05)
    tables = {name: kv.create_sparse(name, args.dim, optimizer=optimizer) for name in CATEGORIES}
    model = DLRM(tables, args.dim)
    optimizer = skt.SparseOptimizer(model, dense=torch.optim.Adam(model.parameters(), lr=3e-3))
    loss_of = nn.BCEWithLogitsLoss(reduction="none")

    def keys_of(batch: Batch) -> dict[skv.SparseVariable, torch.Tensor]:
        return {tables[name]: keys for name, keys in batch.keys.items()}

    for epoch in range(1, args.epochs + 1):
        for batch in skt.prefetch(read_batches(args.file, args.batch, held_out=False), keys_of):
            loss_of(model(batch), batch.labels).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        total, count = 0.0, 0
        with torch.no_grad():
            for batch in read_batches(args.file, args.batch, held_out=True):
                total += loss_of(model(batch), batch.labels).sum().item()
                count += len(batch.labels)
        rows = sum(len(table) for table in tables.values())
        print(f"epoch {epoch}: {rows} rows, held-out logloss {total / (count or np.nan):.4f}")


if __name__ == "__main__":
    main()
