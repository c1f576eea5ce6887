"""Compares sparsekv with PaddlePaddle: one server and one trainer fit a click model."""

import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import sparsekv as skv
from bench.figures import COMMAND, Cell, compare, python_of
from bench.sides import paddle_job as job

EXAMPLES = 1_000_000
VOCABULARIES = np.geomspace(10, 10_000_000, 16)
AUC_TOLERANCE = 0.003
RULE = f"paddle_std_adagrad,lr={job.LR},initial_g2sum={job.INITIAL_G2SUM}"
MODEL = ["--format", "multislot", "--label", "1", "--ignore", "2", "--dim", job.FACTORS, "--json"]


def run(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode != 0:
        sys.stderr.write(done.stderr[-4000:])
    done.check_returncode()
    return done.stdout


def generate(everything: Path, training: Path) -> None:
    """Writes made-up examples, whose ids are Zipf-like in each field.

    A label depends on each id alone, and on the pairs of ids in neighbouring fields.
    """
    rng = np.random.default_rng(0)
    ids = (VOCABULARIES ** rng.random((EXAMPLES, len(VOCABULARIES)))).astype(np.int64)
    ids = ids * len(VOCABULARIES) + np.arange(len(VOCABULARIES))
    factors = np.sin(ids * 78.233)
    logits = np.sin(ids * 12.9898).sum(1) / 2 + (factors[:, ::2] * factors[:, 1::2]).sum(1) / 2 - 1
    labels = rng.random(EXAMPLES) < 1 / (1 + np.exp(-logits))
    # `sparsekv train` holds out one of each ten examples, chosen by the hash of the ten's number.
    tens = [number.to_bytes(8, "little") for number in range(EXAMPLES // 10)]
    held_out = (skv.hash_keys(tens).view(np.uint64) % 10).tolist()
    with everything.open("w") as all_lines, training.open("w") as training_lines:
        for index, (own, label) in enumerate(zip(ids.tolist(), labels, strict=True)):
            line = f"{len(own)} {' '.join(map(str, own))} 1 {label:d} 1 1\n"
            all_lines.write(line)
            if index % 10 != held_out[index // 10]:
                training_lines.write(line)


def train_ours(everything: Path) -> tuple[float, float]:
    table = ["--optimizer", RULE, "--accessor", "click_through,embedx_threshold=0"]
    trainer = [COMMAND, "train", everything, *MODEL, *table, "--epochs", 1, "--batch", job.BATCH]
    printed = run(
        COMMAND, "launch", "--", *trainer, "--shuffle", 0, "--threads", 4, "--mode", "async"
    )
    result = json.loads(printed[printed.index("{") : printed.rindex("}") + 1])
    return result["examples_per_second"], result["auc"]


def train_paddle(everything: Path, training: Path, threads: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as output:
        isolated = ["unshare", "--map-root-user", "--net", python_of("paddle")]
        run(*isolated, job.__file__, training, output, threads)
        seconds = float(Path(output, "seconds").read_text())
        # Score Paddle's model with sparsekv, so that the same code scores both. Its bias is
        # not copied, since the AUC does not depend on it.
        run(COMMAND, "load", f"{output}/save", "features", f"{output}/000", "--optimizer", RULE)
        scores = run(
            COMMAND, "train", everything, *MODEL, "--store", f"{output}/save", "--epochs", 0
        )
    return (EXAMPLES - EXAMPLES // 10) / seconds, json.loads(scores)["auc"]


def beside_paddle() -> Iterator[Cell]:
    with tempfile.TemporaryDirectory() as directory:
        everything, training = Path(directory, "all"), Path(directory, "training")
        generate(everything, training)
        trainers = {
            "sparsekv": partial(train_ours, everything),
            "Paddle": partial(train_paddle, everything, training, 2),
        }
        aucs = defaultdict(list)

        def run_trial(name: str) -> float:
            rate, auc = trainers[name]()
            aucs[name].append(100 * auc)
            return rate / 1000

        sides = {name: partial(run_trial, name) for name in trainers}
        yield from compare("Thousand examples/s", "One epoch", sides, 3, floor=3.5, aim=10)
    yield from (Cell("AUC, percent", "Held out", name, each) for name, each in aucs.items())
    gap = statistics.median(aucs["sparsekv"]) - statistics.median(aucs["Paddle"])
    yield Cell("AUC, percent", "Held out", "Gap", [abs(gap)], at_most=100 * AUC_TOLERANCE)
