"""One small model three ways: plain, with our modules, and after `distribute`.

A test runs the same program on the plain model and on a stored one, and compares the results.
"""

import itertools

import torch
from torch import nn
from torch.testing import assert_close

import sparsekv as skv
import sparsekv.torch as skt

ROWS, DIM = 30, 4
# The accumulator starts above zero, since a first step from zero magnifies rounding.
ADAGRAD = {"lr": 0.2, "initial_accumulator_value": 0.1}
EVERY_KEY = torch.arange(ROWS).view(-1, 3)

_names = itertools.count()


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.tower = nn.Sequential(nn.Embedding(ROWS, DIM, padding_idx=1), nn.Linear(DIM, DIM))
        self.bag = nn.EmbeddingBag(ROWS, DIM, mode="sum")
        self.head = nn.Linear(DIM, 1)

    def forward(self, keys):
        return self.head(self.tower(keys).mean(1) + self.bag(keys))


def adagrad(parameters):
    return torch.optim.Adagrad(parameters, **ADAGRAD)


class Plain:
    """Builds a model and its one optimizer."""

    def __call__(self, seed=0, make=adagrad, rule=None):
        model = Model(seed)
        return model, make(model.parameters())


class WithModules:
    """With `sized`, the modules have num_embeddings. Each call makes new variables."""

    def __init__(self, store, sized):
        self.store, self.sized = store, sized

    def __call__(self, seed=0, make=adagrad, rule=None):
        model, rule = Model(seed), rule or skv.Adagrad(**ADAGRAD)

        def stored(kind, plain, **options):
            variable = self.store.create_sparse(f"table-{next(_names)}", DIM, optimizer=rule)
            keys = None if self.sized else range(ROWS)
            return kind.from_pretrained(variable, plain.weight, False, keys=keys, **options)

        model.tower[0] = stored(skt.Embedding, model.tower[0], padding_idx=1)
        model.bag = stored(skt.EmbeddingBag, model.bag, mode="sum")
        return model, skt.SparseOptimizer(model, dense=make(model.parameters()))


class Distributed:
    """Each call replaces the last model's variables, as a new process would."""

    def __init__(self, store):
        self.store, self.optimizer = store, None

    def __call__(self, seed=0, make=adagrad, rule=None):
        self.close()
        model = Model(seed)
        model, self.optimizer = skt.distribute(
            model, make(model.parameters()), self.store, resume=False
        )
        return model, self.optimizer

    def close(self):
        if self.optimizer is not None:
            self.optimizer.communicator.stop()


def device_of(model):
    return next(model.parameters()).device


def loss_of(model, number):
    keys = torch.randint(ROWS, (8, 3), generator=torch.Generator().manual_seed(number))
    keys = keys.to(device_of(model))
    return (model(keys) - keys[:, :1].sin()).square().mean()


def train(model, optimizer, batches):
    for number in batches:
        optimizer.zero_grad()
        loss_of(model, number).backward()
        optimizer.step()


def outputs(model):
    with torch.no_grad():
        return model(EVERY_KEY.to(device_of(model))).cpu()


def assert_like_plain(program, build):
    assert_close(program(build), program(Plain()), atol=1e-5, rtol=1e-5)
