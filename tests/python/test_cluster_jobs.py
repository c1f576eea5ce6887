"""A job that is training keeps its servers to itself."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import sparsekv as skv
from cluster_support import KEYS, ONES, create_filled, values
from support import python_command, started


def communicator(kv, job, mode="async"):
    return skv.Communicator(kv, mode, rank=0, world_size=1, job=job)


def test_a_second_job_is_refused_and_told_the_name_of_the_live_one(servers, client):
    create_filled(client)
    client.save_all("save")
    intrusions = [
        lambda kv: communicator(kv, "second").start(),
        lambda kv: communicator(kv, "second", "sync").start(),
        lambda kv: kv.load_all("save"),
    ]

    def intrude(intrusion):
        with (
            skv.connect(servers.addresses) as kv,
            pytest.raises(skv.Error, match='the job "nightly" is running'),
        ):
            intrusion(kv)

    with communicator(client, "nightly") as live, ThreadPoolExecutor(3) as pool:
        emb, pushes = live["emb"], 0
        # Side by side, since each waits five seconds to see whether the job is alive.
        refusals = [pool.submit(intrude, intrusion) for intrusion in intrusions]
        while not all(refusal.done() for refusal in refusals):
            emb.push(KEYS, -ONES)
            live.flush()
            pushes += 1
        for refusal in refusals:
            refusal.result()
        emb.push(KEYS, -ONES)
        live.flush()
        assert values(emb) == {pushes + 2}

        live.load_all("save")
        assert values(emb) == {1}

    with skv.connect(servers.addresses) as kv, communicator(kv, "second") as second:
        second.load_all("save")


def test_a_restarted_job_waits_out_the_dead_one_and_takes_over(servers, client, record_property):
    create_filled(client)
    client.save_all("save")
    code = """
        import signal, sys, numpy as np, sparsekv as skv
        kv = skv.connect(sys.argv[1])
        with skv.Communicator(kv, "async", rank=0, world_size=1, job="first try") as trainer:
            trainer["emb"].push(np.arange(64), np.full(64, -10))
            trainer.flush()
            print("training", flush=True)
            signal.pause()
    """
    with started(python_command(code, servers.addresses)) as first:
        assert first.stdout.readline() == "training\n"
    killed_at = time.monotonic()
    assert values(client["emb"]) == {11}

    with communicator(client, "second try") as second:
        record_property("seconds", time.monotonic() - killed_at)
        second.load_all("save")
        second["emb"].push(KEYS, -ONES)
    assert values(client["emb"]) == {2}
