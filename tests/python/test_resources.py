"""A store at the limits of its memory, disk and open files, and the permissions of its files."""

import json
import stat
import subprocess

import numpy as np
import pytest

import sparsekv as skv
from support import python_command, run, run_python

# A program that runs the code in argv[1], then that in argv[2], and prints by how many MiB the
# second raised the peak of resident memory.
MEASURE = """
    import pathlib, re, sys, textwrap
    import numpy as np
    import sparsekv as skv

    def mebibytes(field):
        status = pathlib.Path("/proc/self/status").read_text()
        return int(re.search(field + r":\\s*(\\d+)", status)[1]) / 1024

    exec(textwrap.dedent(sys.argv[1]))
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = mebibytes("VmRSS")
    exec(textwrap.dedent(sys.argv[2]))
    print(mebibytes("VmHWM") - before)
"""


def growth_mib(prepare, work, directory):
    grown = float(run_python(MEASURE, prepare, work, cwd=directory).stdout)
    print(f"the peak grew by {grown:.0f} MiB")
    return grown


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    "work",
    [
        "emb.erase(np.arange(10_000, 14_000)); assert len(emb) == 1000",
        "emb.erase(np.arange(1000)); assert len(emb) == 0",
        "assert not emb.contains(np.arange(10_000, 14_000)).any()",
        "assert emb.contains(np.arange(1000)).all()",
    ],
    ids=["erase absent", "erase present", "contains absent", "contains present"],
)
def test_calls_without_values_take_no_memory_for_wide_rows(work, tmp_path):
    prepare = """
        kv = skv.LargeScaleKV("data", memory="32MiB", durability="none")
        emb = kv.create_sparse("emb", 16_384)
        for keys in np.arange(1000).reshape(-1, 20):
            emb.push(keys, np.ones((20, 16_384), np.float32))
    """
    # The rows would take 125 MiB or more. Reads may refill the budget, and each reading thread has
    # its buffers.
    assert growth_mib(prepare, work, tmp_path) < 48


def test_asking_for_absent_keys_does_not_push_wide_rows_out(tmp_path):
    with skv.LargeScaleKV(tmp_path, memory="32MiB", durability="none") as kv:
        emb = kv.create_sparse("emb", 16_384)
        for keys in np.arange(400).reshape(-1, 20):
            emb.push(keys, np.ones((20, 16_384), np.float32))
        emb.erase(np.arange(400))
        emb.contains(np.arange(10_000, 14_000))
        assert kv.stats().variables["emb"].memory_bytes < 1 << 20


@pytest.mark.parametrize("dim", [3000, 8192, 11_000, 16_384])
def test_a_wide_row_takes_its_stated_size(dim, kv):
    rows = (64 << 20) // (8 * dim)
    kv.create_sparse("emb", dim).push(range(rows), np.ones((rows, dim), np.float32))
    assert kv.stats().variables["emb"].memory_bytes < 1.06 * rows * (8 * dim + 25)


@pytest.mark.unsanitized
def test_a_saves_buffers_are_inside_the_budget(tmp_path):
    work = """
        kv = skv.LargeScaleKV(memory="256MiB")
        emb = kv.create_sparse("emb", 64)
        try:
            while True:
                emb.push(np.arange(1000) + len(emb), ones)
        except skv.FullError:
            rows = len(emb)
        for _ in range(3):
            save = kv.save_all("save", wait=False)
            while not save.done():
                emb.push(rng.integers(rows, size=1000), ones)
            save.result()
    """
    prepare = "ones, rng = np.ones((1000, 64), np.float32), np.random.default_rng(0)"
    assert 200 < growth_mib(prepare, work, tmp_path) < 256 + 12  # With threads and huge pages.


@pytest.mark.unsanitized
def test_a_store_has_more_files_than_it_may_open(tmp_path):
    code = """
        import glob, resource
        import numpy as np
        import sparsekv as skv

        resource.setrlimit(resource.RLIMIT_NOFILE, (80, 80))
        with skv.LargeScaleKV("data", memory="16MiB") as kv:
            emb = kv.create_sparse("emb", 256, optimizer=skv.SGD(1), initializer=skv.Constant(0))
            batches = np.arange(60_000).reshape(-1, 1000)
            for keys in batches:
                emb.push(keys, np.ones((1000, 256)))
            for _ in range(2):
                kv.save_all("save")
                kv.load_all("save")
            assert len(glob.glob("data/live/*.sst")) > 100
            for keys in batches[::6]:
                emb.push(keys, np.ones((1000, 256)))
                assert (emb.pull(keys) == -2).all()
            assert kv.save_all("save").rows_written == 60_000
    """
    assert run_python(code, cwd=tmp_path).stderr == ""


FULL_DISK = """
    import contextlib, json, os, pathlib, shutil, signal, sys, time
    import numpy as np
    import sparsekv as skv

    def fill_disk():
        with contextlib.suppress(OSError), open("disk/filler", "ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))

    kv = skv.LargeScaleKV("disk/data", memory="16MiB")
    spec = {"optimizer": skv.SGD(1), "initializer": skv.Constant(0)}
    if sys.argv[1] == "fill":
        kv.create_sparse("small", 4, **spec).push([1], np.ones((1, 4)))
        big = kv.create_sparse("big", 256, **spec)
        with contextlib.suppress(skv.FullError):
            while len(big) < int(sys.argv[2]):
                big.push(np.arange(500) + len(big), np.ones((500, 256)))
        fill_disk()
        pathlib.Path("rows").write_text(str(len(big)))
        os.kill(os.getpid(), signal.SIGKILL)

    rows = int(pathlib.Path("rows").read_text())
    assert len(kv["big"]) == rows > 0
    assert (kv["big"].pull(range(rows)) == -1).all()
    fill_disk()
    if sys.argv[1] == "read":
        os.kill(os.getpid(), signal.SIGKILL)

    kv.drop("big")
    # The variable's files are deleted, which leaves the store's reserve and little else.
    deadline = time.monotonic() + 30
    while shutil.disk_usage("disk").used > os.path.getsize("disk/filler") + (18 << 20):
        assert time.monotonic() < deadline, kv.stats()
        time.sleep(0.01)
    kv["small"].push([1], np.ones((1, 4)))
    print(json.dumps([kv.variables(), kv["small"].pull(1).tolist()]))
"""


@pytest.mark.parametrize("rows", [2000, 10**6], ids=["filled by others", "filled by the store"])
def test_a_store_killed_on_a_full_disk_opens_serves_and_drops(rows, tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"]).returncode != 0:
        pytest.skip(
            "needs `unshare --map-root-user --mount`; allow user namespaces, or run as root"
        )
    (tmp_path / "disk").mkdir()
    script = f"""
        mount -t tmpfs -o size=200m none disk || exit
        for step in "fill {rows}" read read; do
            timeout 60 "$@" $step
            [ $? = 137 ] || exit 1
        done
        timeout 60 "$@" drop
    """
    result = run([*unshare, "sh", "-c", script, "sh", *python_command(FULL_DISK)], cwd=tmp_path)
    assert json.loads(result.stdout) == [["small"], [-2] * 4]


def others_may_enter(path):
    return bool(path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO))


def test_a_data_directory_is_private(tmp_path):
    data = tmp_path / "data"
    for _ in range(2):
        with skv.LargeScaleKV(data) as kv:
            kv.create_sparse("emb", 1).push([1], [[1]])
            assert not others_may_enter(data)
        data.chmod(0o755)


def test_a_directory_with_other_contents_keeps_its_rights_and_hides_the_rows(tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / "train.py").touch()
    with skv.LargeScaleKV(tmp_path) as kv:
        kv.create_sparse("emb", 1).push([1], [[1]])
        assert not any(others_may_enter(tmp_path / name) for name in ("log", "live", "LOCK"))
    assert others_may_enter(tmp_path)
    assert [others_may_enter(point) for point in tmp_path.glob("point-*")] == [False]
