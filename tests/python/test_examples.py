"""The programs in examples/, and each release's copies of them where they differ."""

import random
import re
import sys

import pytest

from support import ROOT, editions, run


def figures(example, *arguments):
    """The last number of each line that the example prints."""
    output = run([sys.executable, ROOT / example, *arguments]).stdout
    return [float(number) for number in re.findall(r"([\d.]+)\n", output)]


@pytest.mark.parametrize("dlrm", editions("examples/dlrm.py"))
def test_dlrm_learns_what_two_categories_decide(dlrm, servers, tmp_path):
    rng = random.Random(0)
    with open(tmp_path / "clicks.tsv", "w") as file:
        for _ in range(20_000):
            ids = [rng.randrange(20) for _ in range(26)]
            integers = [rng.choice(["", "-1", "3", "250"]) for _ in range(13)]
            label = int(ids[0] + ids[1] > 18)
            print(label, *integers, *(f"{id:08x}" if id else "" for id in ids), sep="\t", file=file)
    embedded = figures(dlrm, file.name)
    assert embedded[0] < 0.4  # Guessing gives 0.69.
    assert figures(dlrm, file.name, "--servers", servers.addresses) == embedded


@pytest.mark.parametrize("two_tower", editions("examples/two_tower.py"))
def test_two_tower_learns_tastes(two_tower, tmp_path):
    rng = random.Random(0)
    with open(tmp_path / "ratings.csv", "w") as file:
        print("userId,movieId,rating,timestamp", file=file)
        for _ in range(20_000):
            user = rng.randrange(200)
            print(user, 20 * rng.randrange(40) + user % 20, 4.0, 0, sep=",", file=file)
    recalls = figures(two_tower, file.name)
    assert recalls[0] < 0.2 < 0.8 < recalls[-1]


def test_two_tower_on_movielens(movielens):
    recalls = figures("examples/two_tower.py", movielens)
    assert recalls[0] < 0.02 < 0.1 < recalls[-1]
