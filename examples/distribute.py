"""An ordinary training loop, made distributed by one call.

sparsekv launch --servers 2 --trainers 2 -- python examples/distribute.py ratings.csv --mode async
"""

import argparse
import os

from ratings import Model, adagrad, auc, batches, loss_of, read_ratings

import sparsekv as skv
import sparsekv.torch as skt

parser = argparse.ArgumentParser()
parser.add_argument("ratings")
parser.add_argument("--mode", help="sync, async, half_async or geo; without it, plain PyTorch")
parser.add_argument("--local-sparse", nargs="+", help="in geo, the tables that train locally")
arguments = parser.parse_args()
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

training, held_out = read_ratings(arguments.ratings)
model = Model()
optimizer = adagrad(model.parameters())
if arguments.mode:
    model, optimizer = skt.distribute(
        model, optimizer, skv.connect(), arguments.mode, local_sparse=arguments.local_sparse
    )

for epoch in range(3):
    for batch in batches(training, epoch):
        own = batch[rank::ranks]
        optimizer.zero_grad()
        loss_of(model(own), own).backward()
        optimizer.step()

if arguments.mode:
    optimizer.synchronize()
if rank == 0:
    print(f"AUC {auc(model, held_out):.4f}")
