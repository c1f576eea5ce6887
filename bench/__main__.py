"""Runs benchmarks, and writes their figures into docs/performance.md. Use ./dev bench."""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from bench import copies, embedded, files, report, resize, s3, serving, steps, training
from bench.figures import COMMAND, ROOT, Cell


def native(name: str) -> Iterator[Cell]:
    with subprocess.Popen([f"{COMMAND}_bench", name], stdout=subprocess.PIPE) as process:
        yield from (Cell(**json.loads(line)) for line in process.stdout or ())
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, process.args)


def natives(*names: str) -> dict[str, Callable[[], Iterable[Cell]]]:
    return {name: partial(native, name) for name in names}


BENCHMARKS = {
    "torchrec": steps.beside_torchrec,
    "servers": steps.on_servers,
    **natives("maps", "prefetch", "gather", "threads", "footprint", "growth", "grpc", "local"),
    **natives("disk", "disk-costs"),
    "lookahead": steps.while_spilling,
    "torch": embedded.beside_torch,
    "fbgemm": embedded.beside_fbgemm,
    "tfra": embedded.beside_tfra,
    "paddle": training.beside_paddle,
    **natives("log", "save", "recovery", "spill"),
    "s3": s3.measure,
    "int8": serving.measure,
    "files": files.measure,
    "copies": copies.measure,
    "resize": resize.measure,
    "saturated": copies.while_saturated,
}


def main() -> int:
    parser = argparse.ArgumentParser("./dev bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--print-only", action="store_true", help="leave the docs as they are")
    arguments = parser.parse_args()
    for name in set(arguments.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {name!r}; choose among {', '.join(BENCHMARKS)}")

    problems = []
    for name in arguments.names or BENCHMARKS:
        cells: list[Cell] = []
        try:
            for cell in BENCHMARKS[name]():
                if not cells or cells[-1].table != cell.table:
                    print(f"{name}: {cell.table}")
                print(report.describe(cell), flush=True)
                cells.append(cell)
        except (subprocess.SubprocessError, OSError, AssertionError) as error:
            problems.append(f"{name} failed: {error}")
            continue
        if not arguments.print_only:
            report.publish(ROOT / "docs" / "performance.md", name, cells)
        problems += [f"{name} missed a target: {cell.line}" for cell in cells if cell.missed]
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


sys.exit(main())
