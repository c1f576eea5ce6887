"""What earlier releases stored still opens, and what they made public is still there."""

import json
import shutil

import numpy as np
import pytest

import sparsekv as skv
import surface
from support import ROOT, Servers, cli, contents, image

RELEASES = sorted(path.parent for path in ROOT.glob("tests/fixtures/releases/*/expected.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "release")


def assert_holds(kv, release, stored, pushes):
    assert contents(kv["plain"]) == {key: [-pushes * key, -pushes] for key in range(60)}
    recorded = json.loads((release / "expected.json").read_text())
    # Built again from their text, since later releases may add settings.
    specs = {name: eval(text, vars(skv)) for name, text in recorded[f"{stored} specs"].items()}
    assert {name: stats.spec for name, stats in kv.stats().variables.items()} == specs
    expected, found = recorded[stored], image(kv)
    assert found.keys() == expected.keys()
    for name, columns in expected.items():
        for column, values in columns.items():
            # A log replayed on another type of CPU may differ in the last bit.
            np.testing.assert_allclose(
                found[name][column], values, rtol=1e-5, atol=1e-7, err_msg=f"{name}: {column}"
            )


def test_a_released_save_loads(release, store):
    shutil.copytree(release / "save", release.parent / "save")
    directory = "save" if isinstance(store, skv.Client) else release / "save"
    assert store.load_all(directory) == b"attached"
    assert_holds(store, release, "save", pushes=2)
    cli("verify", release / "save")


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda path: path.name)
def test_a_released_int8_export_opens(release):
    with skv.open(release / "export") as served:
        assert image(served) == json.loads((release / "expected.json").read_text())["export"]


def test_a_released_data_directory_opens_with_its_spilled_rows_and_its_log(release):
    assert list(release.glob("data/point-*/rocksdb/*.sst")) and list(release.glob("data/log/*"))
    cli("verify", release / "data")
    for _ in range(2):
        with skv.LargeScaleKV(release / "data", memory="16MiB") as kv:
            assert_holds(kv, release, "data", pushes=3)


def test_the_directories_of_a_cluster_from_before_identities_open_whole(tmp_path):
    root = shutil.copytree(RELEASES[0] / "cluster", tmp_path / "cluster")
    with skv.open(root, memory="64MiB") as kv:
        assert_holds(kv, root, "data", pushes=2)
    # The first client founds the cluster, and the second finds that record.
    for _ in range(2):
        with Servers(root, 2) as servers, skv.connect(servers.addresses) as kv:
            assert_holds(kv, root, "data", pushes=2)
            kv.save_all("save")
    with skv.open(root / "save", memory="64MiB") as kv:
        assert_holds(kv, root, "data", pushes=2)


@pytest.mark.unsanitized
def test_the_public_surface_loses_only_what_the_changelog_names():
    assert RELEASES
    present = surface.present()
    assert not surface.dropped_in_silence(present), "restore these, or name them in CHANGELOG.md"
    assert present == surface.recorded(), "to record the change, run tests/python/surface.py"


@pytest.mark.parametrize(
    ("text", "excused"),
    [
        ("## Next\n`Store.save(name)` lost `old`.", {"python sparsekv.Store.save(old) 3"}),
        ("## Next\n`skv.Old` is gone.", {"python sparsekv.Old", "python sparsekv.Old.start"}),
        ("## Next\n`sparsekv serve --old` is gone.", {"command serve --old"}),
        ("## Next\n`Reply.old` is gone.", {"protocol Reply.old = 1 string"}),
        ("## Next\n`Store`, `serve`, `Store.save_all`, `serve --older`, `NotOld`, Old.", set()),
        ("## Next\nNothing.\n## Earlier\n`Store.save` changed.", set()),
    ],
)
def test_the_changelog_excuses_only_the_lines_that_it_names(text, excused):
    remaining = {"python sparsekv.Store", "python sparsekv.Store.save", "command serve"}
    gone = {
        *("python sparsekv.Store.save(old) 3", "python sparsekv.Old", "python sparsekv.Old.start"),
        *("command serve --old", "protocol Reply.old = 1 string"),
    }
    assert surface.unexplained(gone, remaining, text) == gone - excused
