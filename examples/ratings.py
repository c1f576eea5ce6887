"""What the examples of distributed training share: MovieLens, and an ordinary model of it."""

import numpy as np
import torch
from torch import nn


def read_ratings(path):
    """Returns the training rows and the held-out rows, each (user, film, rating is 4 or more)."""
    users, films, stars = np.loadtxt(path, delimiter=",", skiprows=1, usecols=(0, 1, 2)).T
    rows = torch.tensor(np.stack([users, films, stars >= 4], 1)).long()
    held_out = torch.arange(len(rows)) % 10 == 9
    return rows[~held_out], rows[held_out]


def batches(rows, epoch, size=256):
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(epoch))
    return rows[order].split(size)


def loss_of(logits, rows):
    return nn.functional.binary_cross_entropy_with_logits(logits, rows[:, 2].float())


@torch.no_grad()
def auc(model, rows):
    _, place, count = model(rows).unique(return_inverse=True, return_counts=True)
    ranks = (count.cumsum(0) - (count - 1) / 2).double()[place]
    positives = int(rows[:, 2].sum())
    wins = ranks[rows[:, 2] == 1].sum() - positives * (positives + 1) / 2
    return float(wins) / (positives * (len(rows) - positives))


class Model(nn.Module):
    def __init__(self, users=1000, films=200_000, dim=4):
        super().__init__()
        torch.manual_seed(0)
        self.user = nn.Embedding(users, dim, sparse=True)
        self.film = nn.Embedding(films, dim, sparse=True)
        self.head = nn.Linear(2 * dim, 1)
        for table in (self.user, self.film):
            nn.init.normal_(table.weight, std=0.01)

    def forward(self, rows):
        return self.head(torch.cat([self.user(rows[:, 0]), self.film(rows[:, 1])], 1)).squeeze(1)


def adagrad(parameters):
    return torch.optim.Adagrad(parameters, lr=0.2, initial_accumulator_value=1e-4)
