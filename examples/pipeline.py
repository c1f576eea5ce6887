"""Two workers look rows up, and a third runs the dense layer, on a GPU if it has one.

sparsekv launch --servers 1 --trainers 3 -- python examples/pipeline.py ratings.csv
"""

import sys

import torch
from ratings import adagrad, batches, read_ratings
from torch import nn

import sparsekv as skv
import sparsekv.torch as skt


def look_up(pipeline, kv):
    rule = skv.Adagrad(0.2, initial_accumulator_value=1e-4)
    table = skt.Embedding(kv.create_sparse("rows", 4, optimizer=rule))
    optimizer = skt.SparseOptimizer(table)
    outputs = {}

    def finish_one():
        number, arrays = pipeline.receive_backward()
        outputs.pop(number).backward(torch.from_numpy(arrays["rows"]))
        optimizer.step()

    for batch in pipeline.get_heter_file_shard(batches(read_ratings(sys.argv[1])[0], 0)):
        if pipeline.pending == pipeline.in_flight:
            finish_one()
        # Users and films share the table: users get the even keys, and films the odd ones.
        rows = table(2 * batch[:, :2] + torch.tensor([0, 1])).flatten(1)
        outputs[pipeline.send_forward({"rows": rows, "labels": batch[:, 2].float()})] = rows
    while pipeline.pending:
        finish_one()


def run_head(pipeline):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    head = nn.Linear(8, 1, device=device)
    optimizer, losses = adagrad(head.parameters()), []
    for number, arrays in pipeline:
        rows = torch.tensor(arrays["rows"], device=device, requires_grad=True)
        labels = torch.tensor(arrays["labels"], device=device)
        loss = nn.functional.binary_cross_entropy_with_logits(head(rows).squeeze(1), labels)
        optimizer.zero_grad()
        loss.backward()
        pipeline.send_backward(number, {"rows": rows.grad})
        optimizer.step()
        losses.append(loss.item())
    print(f"{len(losses)} micro-batches, and a final loss of {sum(losses[-20:]) / 20:.4f}")


with skv.connect() as kv, skv.HeterClient(kv, stages=[2, 1]) as pipeline:
    look_up(pipeline, kv) if pipeline.stage == 0 else run_head(pipeline)
