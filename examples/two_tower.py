"""A two-tower recommender on MovieLens (GroupLens, University of Minnesota).

    python examples/two_tower.py ratings.csv [--servers ps0:7070,ps1:7070]

The file has a header, and then a user and a film in the first two fields of each line. The towers
learn to place users near the films that they rated, with the batch's other films as negatives.
Every tenth rating is held out, and counts as found if its film is among its user's best 50.
"""

import argparse
import csv

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sparsekv as skv
import sparsekv.torch as skt

BEST = 50


def read_ratings(path: str) -> torch.Tensor:
    pairs = []
    with open(path, encoding="utf-8-sig", errors="replace", newline="") as file:
        lines = csv.reader(file)
        next(lines, None)
        for fields in filter(None, lines):
            try:
                pairs.append((int(fields[0]), int(fields[1])))
            except (IndexError, ValueError):
                raise SystemExit(
                    f"{path}, line {lines.line_num}: expected two comma-separated ids"
                ) from None
    if len(pairs) < 10:
        raise SystemExit(f"{path} has fewer than ten ratings")
    return torch.tensor(pairs)


def tower(kv: skv.Store, name: str, dim: int) -> nn.Module:
    table = kv.create_sparse(
        name, dim, optimizer=skv.Adagrad(lr=0.1), initializer=skv.Normal(std=0.05)
    )
    return nn.Sequential(skt.Embedding(table), nn.Linear(dim, dim))


@torch.no_grad()
def recall(model: nn.ModuleDict, held_out: torch.Tensor, films: torch.Tensor) -> float:
    catalogue = model["film"](films)
    found = 0
    for chunk in held_out.split(1024):
        scores = model["user"](chunk[:, 0]) @ catalogue.T
        best = films[scores.topk(min(BEST, len(films))).indices]
        found += int((best == chunk[:, 1:]).sum())
    return found / len(held_out)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a two-tower recommender")
    parser.add_argument("file")
    parser.add_argument("--servers", help="host:port,host:port (default: a store in this process)")
    parser.add_argument("--dim", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    torch.manual_seed(0)

    ratings = read_ratings(args.file)
    is_held_out = torch.arange(len(ratings)) % 10 == 9
    films, positions, counts = ratings[:, 1].unique(return_inverse=True, return_counts=True)
    # Popular films turn up as negatives more often, which the loss must allow for.
    examples = TensorDataset(ratings[~is_held_out], counts.log()[positions[~is_held_out]])

    kv = skv.connect(args.servers) if args.servers else skv.LargeScaleKV()
    model = nn.ModuleDict({name: tower(kv, name, args.dim) for name in ("user", "film")})
    optimizer = skt.SparseOptimizer(model, dense=torch.optim.Adam(model.parameters()))

    print(f"untrained: recall@{BEST} {recall(model, ratings[is_held_out], films):.4f}")
    for epoch in range(1, args.epochs + 1):
        for pairs, popularity in DataLoader(examples, batch_size=512, shuffle=True):
            scores = model["user"](pairs[:, 0]) @ model["film"](pairs[:, 1]).T - popularity
            nn.functional.cross_entropy(scores, torch.arange(len(pairs))).backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch}: recall@{BEST} {recall(model, ratings[is_held_out], films):.4f}")


if __name__ == "__main__":
    main()
