"""Federated averaging. Each client trains on its own file, and the last rank coordinates.

sparsekv launch --servers 1 --trainers 4 -- python examples/federated.py a.csv b.csv c.csv
"""

import argparse
import os

import torch
from ratings import Model, adagrad, auc, batches, loss_of, read_ratings
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import sparsekv as skv

parser = argparse.ArgumentParser()
parser.add_argument("files", nargs="+")
parser.add_argument("--rounds", type=int, default=3, help="of one epoch each")
parser.add_argument("--deadline", type=float, default=60, help="seconds for a round")
parser.add_argument("--silent", type=int, help="a client that vanishes after its first round")
arguments = parser.parse_args()
rank, clients = int(os.environ["RANK"]), len(arguments.files)
kv, model = skv.connect(), Model()
first = parameters_to_vector(model.parameters())
shared = kv.create_dense("model", first)


def take_shared_model():
    vector_to_parameters(torch.from_numpy(shared.pull()), model.parameters())


def coordinate(federation):
    for number in range(arguments.rounds + 1):
        # The first round waits longer, for the clients to start.
        reports = federation.query_fl_clients_info(timeout=arguments.deadline if number else 120)
        done = {id: info["examples"] for id, info in reports.items() if info["round"] == number - 1}
        if done:
            total = sum(done.values())
            shared.assign(sum(kv[f"client-{id}"].pull() * n / total for id, n in done.items()))
        print(f"round {number}: averaged the clients {list(done)}")
        state = "join" if number < arguments.rounds else "finish"
        federation.save_fl_strategy(dict.fromkeys(reports, skv.FLStrategy(state, number)))
    # Only to score the result. A real coordinator has no such files.
    take_shared_model()
    print(f"AUC {auc(model, torch.cat([read_ratings(file)[1] for file in arguments.files])):.4f}")


def take_part(federation):
    training, _ = read_ratings(arguments.files[rank])
    own, optimizer = kv.create_dense(f"client-{rank}", first), adagrad(model.parameters())
    info = {"round": None, "examples": len(training)}
    while (told := federation.report(info)).next_state != "finish":
        if rank == arguments.silent and told.iteration_num == 1:
            os._exit(0)
        if told.next_state == "join":
            take_shared_model()
            for batch in batches(training, told.iteration_num):
                optimizer.zero_grad()
                loss_of(model(batch), batch).backward()
                optimizer.step()
            own.assign(parameters_to_vector(model.parameters()))
            info["round"] = told.iteration_num


with skv.FLCommunicator(kv, clients, rank if rank < clients else None) as federation:
    take_part(federation) if rank < clients else coordinate(federation)
