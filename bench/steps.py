"""Training steps of a model with 26 tables: beside TorchRec's, on two servers, and on disk."""

import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import numpy as np

from bench.embedded import Side, start
from bench.figures import COMMAND, Cell, compare, python_of

RATES = "Thousand examples/s"
# Examples in a batch, and ids in each of an example's features.
SHAPES = [(256, 1), (2048, 1), (512, 20)]


def trainer(*arguments: str) -> AbstractContextManager[Side]:
    return start(python_of("torchrec"), "recommender", *arguments)


def line_of(work: str, examples: int, ids: int) -> str:
    return f"{work}, batch {examples:,}" + (f" of {ids} ids" if ids > 1 else "")


@contextmanager
def server(index: int) -> Iterator[str]:
    """Yields the address of one of two servers."""
    command = [str(COMMAND), "serve", "--listen=127.0.0.1:0", f"--index={index}", "--count=2"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        try:
            assert process.stdout is not None
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def beside_torchrec() -> Iterator[Cell]:
    with trainer("stored") as ours, trainer("fused") as theirs:
        # Whole steps go first. The sparse half's fixed gradients would make Adagrad's sums too
        # large for their updates to show, and the weights so large that the dense layers diverge.
        works = [("whole", "Whole DLRM step", 1.05, 1.5), ("sparse", "Sparse half", 1.5, 3)]
        # The checks precede the trials, in which the sides take different numbers of steps.
        for work, *_ in works:
            for shape in SHAPES:
                # The sparse half's outputs then show what whole steps have done to the tables.
                for checked in dict.fromkeys([work, "sparse"]):
                    outputs = [side.outputs(checked, *shape) for side in (ours, theirs)]
                    # A rounding error can switch a ReLU for one example, which moves a few rows.
                    # So the close check is on the mean.
                    np.testing.assert_allclose(outputs[0], outputs[1], atol=1e-2)
                    np.testing.assert_array_less(np.abs(outputs[0] - outputs[1]).mean(), 1e-6)
        for work, name, floor, aim in works:
            for shape in SHAPES:
                # Only PyTorch's own operators use a second thread, and the sparse half has none.
                sides = {
                    "sparsekv": partial(ours.ask, "trial", work, *shape, 1 + (work == "whole"))
                }
                for label, threads in ("TorchRec, 1 thread", 1), ("TorchRec, 2 threads", 2):
                    sides[label] = partial(theirs.ask, "trial", work, *shape, threads)
                yield from compare(RATES, line_of(name, *shape), sides, 5, floor, aim)


def on_servers() -> Iterator[Cell]:
    with ExitStack() as stack:
        addresses = ",".join(stack.enter_context(server(index)) for index in range(2))
        remote = stack.enter_context(trainer("stored", addresses))
        embedded = stack.enter_context(trainer("stored"))
        for shape in SHAPES:
            for work in "sparse", "modules":
                outputs = remote.outputs(work, *shape), embedded.outputs("sparse", *shape)
                np.testing.assert_array_equal(*outputs)

        def sides(
            shape: tuple[int, int], *named: tuple[str, Side, str]
        ) -> dict[str, partial[float]]:
            return {name: partial(side.ask, "trial", work, *shape, 1) for name, side, work in named}

        for shape in SHAPES:
            pair = sides(shape, ("Two servers", remote, "sparse"), ("Embedded", embedded, "sparse"))
            yield from compare(RATES, line_of("Sparse half", *shape), pair, 5, 0.5, 0.75)
        for shape in SHAPES:
            pair = sides(
                shape, ("26 modules", remote, "modules"), ("A collection", remote, "sparse")
            )
            yield from compare(
                f"{RATES}, on two servers", line_of("Sparse half", *shape), pair, 5, 0.5, 0.8
            )


def while_spilling() -> Iterator[Cell]:
    examples = 2048
    with trainer("spilled") as spilled, trainer("stored") as in_memory:
        sides = {"A tenth in memory": spilled, "All in memory": in_memory}
        np.testing.assert_array_equal(*(s.outputs("whole", examples, 1) for s in sides.values()))
        for threads in 1, 2:
            line = f"{line_of('Whole DLRM step', examples, 1)}, PyTorch threads: {threads}"
            trials = {
                name: partial(side.ask, "trial_with_prefetch", examples, threads)
                for name, side in sides.items()
            }
            yield from compare(RATES, line, trials, 5, 0.7, 0.9)
