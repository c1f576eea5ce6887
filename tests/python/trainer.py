"""One rank of the job that test_clusters.py runs, and the same job in plain PyTorch."""

import argparse
import json
import os
import signal
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import sparsekv as skv
import sparsekv.torch as skt

ROWS, DIM, BATCH, STEPS, LR = 200, 8, 32, 200, 0.1
SETTINGS = {"sgd": skv.SGD(LR), "adagrad": skv.Adagrad(LR, initial_accumulator_value=0.1)}


def first_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.EmbeddingBag(ROWS, DIM), nn.Linear(DIM, 1, bias=False))


def dense_optimizer(name, parameters):
    if name == "sgd":
        return torch.optim.SGD(parameters, LR)
    return torch.optim.Adagrad(parameters, LR, initial_accumulator_value=0.1)


def batch_of(step):
    generator = torch.Generator().manual_seed(step)
    keys = (ROWS * torch.rand(BATCH, 3, generator=generator) ** 2).long()
    return keys, keys.float().sin().sum(1, keepdim=True)


def loss_of(model, step, rank=0, ranks=1):
    keys, targets = batch_of(step)
    return nn.functional.mse_loss(model(keys.chunk(ranks)[rank]), targets.chunk(ranks)[rank])


def train_in_pytorch(name):
    model = first_model()
    optimizer = dense_optimizer(name, model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
    return torch.cat([model[0].weight, model[1].weight]).detach().numpy()


def train_with_a_stored_head(comm, name, model, sparse):
    head = comm.create_dense("head", model[1].weight, optimizer=SETTINGS[name])
    for step in range(STEPS):
        model[1].weight = nn.Parameter(torch.from_numpy(head.pull()))
        loss_of(model, step, comm.rank, comm.world_size).backward()
        head.push(model[1].weight.grad)
        sparse.step()
        if step == STEPS // 4 and comm.rank == 0:
            print("midway", flush=True)
        if step == STEPS - 20 and comm.rank == 0:
            sys.stdin.read()  # The job must not end before the test has done its damage.
    return head.pull()


def train_with_ddp(comm, name, model, sparse, dies):
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    # torchrun's store outlives a restart and still has the old addresses, hence the prefix.
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(attempt, store), rank=comm.rank, world_size=2
    )
    dense = dense_optimizer(name, model.parameters())
    first = 0
    if attempt != "0":
        state = skt.load_checkpoint(comm, "checkpoint")
        model.load_state_dict(state["model"])
        dense.load_state_dict(state["dense"])
        first = state["step"]
        if comm.rank == 0:
            print("resumed at", first, flush=True)
    parallel = nn.parallel.DistributedDataParallel(model)
    for step in range(first, STEPS):
        if step % 60 == 0 and comm.rank == 0:
            state = {"model": model.state_dict(), "dense": dense.state_dict(), "step": step}
            skt.save_checkpoint(comm, "checkpoint", state)
        loss_of(parallel, step, comm.rank, comm.world_size).backward()
        if dies and (step, comm.rank, attempt) == (100, 1, "0"):
            os.kill(os.getpid(), signal.SIGKILL)
        for each in (sparse, dense):
            each.step()
            each.zero_grad()
    dist.destroy_process_group()
    return model[1].weight.detach().numpy()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("optimizer")
    for flag in ("--ddp", "--lives", "--dies"):
        parser.add_argument(flag, action="store_true")
    args = parser.parse_args()

    skv.fleet.init()
    comm = skv.fleet.init_worker("sync")
    emb = comm.create_sparse("emb", DIM, optimizer=SETTINGS[args.optimizer])
    model = first_model()
    if comm.rank == 0:
        comm.push_sparse_param("emb", model[0].weight)
    comm.barrier()
    model[0] = skt.EmbeddingBag(emb)
    sparse = skt.SparseOptimizer(model)
    if args.ddp:
        head = train_with_ddp(comm, args.optimizer, model, sparse, args.dies)
    else:
        head = train_with_a_stored_head(comm, args.optimizer, model, sparse)
    if comm.rank == 0:
        print(json.dumps(np.concatenate([emb.pull(range(ROWS)), head]).tolist()))
    skv.fleet.stop()


if __name__ == "__main__":
    main()
