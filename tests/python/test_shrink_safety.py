"""A shrink drops what is stale, and nothing that a user would expect to keep."""

import json
import shutil

import numpy as np
import pytest

import sparsekv as skv
from support import PLAIN_SGD, ROOT, cli, contents

GRACE = 30


def pushed(store, name="emb", **spec):
    emb = store.create_sparse(name, 2, **PLAIN_SGD, **spec)
    emb.push([1, 2], np.ones((2, 2)))
    return emb


def ages(emb, keys):
    return emb.pull(keys, columns=["age"])["age"].ravel().tolist()


def test_rows_written_before_the_clock_was_set_count_as_written_then(store):
    emb = pushed(store, expiry=skv.Idle(30))
    assert emb.shrink(now=20_000) == 0
    assert (ages(emb, [1, 2]), store.stats().variables["emb"].clock) == ([0, 0], 20_000)
    assert emb.shrink(now=20_029) == 0
    emb.push([2], np.ones((1, 2)))
    assert emb.shrink(now=20_030) == 1


def test_a_clock_that_has_only_counted_can_be_set_to_a_date(store):
    emb = pushed(store, expiry=skv.Idle(30))
    assert [emb.shrink() for _ in range(25)] + [emb.shrink(now=20_000)] == [0] * 26
    assert ages(emb, [1]) == [25]


def test_setting_the_clock_does_not_decay_the_counts(store):
    emb = store.create_sparse("emb", 2, accessor=skv.ClickThrough())
    emb.push([1], np.ones((1, 2)), show=100, click=5)
    assert emb.shrink(now=20_000) == 0
    assert emb.pull([1], columns=["show"])["show"].tolist() == [[100]]


@pytest.mark.parametrize("through", ["save", "weights_only", "file", "restart"])
def test_the_clock_keeps_its_setting(through, servers, client, tmp_path):
    emb = pushed(client, expiry=skv.Idle(30))
    emb.shrink(now=20_000)
    if through == "restart":
        for server in servers:
            server.kill()
            server.start()
    elif through == "file":
        emb.dump(tmp_path / "emb.csv")
        client.load_file("emb", tmp_path / "emb.csv")
    else:
        client.save_all("save")
        client.load_all("save", weights_only=through == "weights_only")
        report = json.loads(cli("inspect", tmp_path / "save", "--json").stdout)
        assert report["variables"][0]["clock"] == 20_000
    assert [emb.shrink(now=20_029), emb.shrink(now=20_030)] == [0, 2]


def test_a_shrink_by_one_period_keeps_what_was_written_since_the_last(store):
    emb = pushed(store, expiry=skv.Idle(1))
    assert emb.shrink() == 0
    emb.push([2], np.ones((1, 2)))
    assert [emb.shrink(now=2), emb.shrink(now=2)] == [1, 0]
    assert list(contents(emb)) == [2]


def test_a_log_of_version_1_replays_its_shrinks_as_they_were_written(tmp_path):
    data = shutil.copytree(ROOT / "tests/fixtures/releases/0.1.0/shrinks", tmp_path / "data")
    for _ in range(2):
        with skv.LargeScaleKV(data, memory="16MiB") as kv:
            found = {
                name: (each.clock, sorted(contents(kv[name])))
                for name, each in kv.stats().variables.items()
            }
            assert found == {
                "idle": (1, [3]),
                "days": (20_000, [3]),
                "ads": (1, [3]),
                "loaded": (1, []),
            }
    with skv.LargeScaleKV(data, memory="16MiB") as kv:
        # Version 1 does not say whether a clock was set, so the next `now` counts as the first.
        assert kv["days"].shrink(now=20_030) == 0
        assert kv["days"].shrink(now=20_060) == 1


def test_a_time_in_another_unit_must_be_asked_for(store):
    emb = pushed(store, expiry=skv.Idle(30))
    emb.shrink(now=20_000)
    with pytest.raises(skv.ArgumentError, match=r"emb.*1728000000.*20000.*allow_jump"):
        emb.shrink(now=20_000 * 86_400)
    assert (len(emb), store.stats().variables["emb"].clock) == (2, 20_000)
    assert emb.shrink(now=20_000 * 86_400, allow_jump=True) == 2


def test_a_jump_is_measured_against_the_periods_too(kv):
    emb = pushed(kv, expiry=skv.Idle(86_400))
    emb.shrink(now=1)
    with pytest.raises(skv.ArgumentError, match="allow_jump"):
        emb.shrink(now=86_400_001)
    assert emb.shrink(now=86_400_000) == 2


def test_the_command_checks_every_clock_before_it_moves_one(servers, client):
    pushed(client, "a", expiry=skv.Idle(30)).shrink(now=1_000_000)
    pushed(client, "b", expiry=skv.Idle(30)).shrink(now=10)
    shrink = ["shrink", f"grpc://{servers.addresses}", "--now", 2_000_000]
    assert "--allow-jump" in cli(*shrink, status=1).stderr
    assert (len(client["a"]), len(client["b"])) == (2, 2)
    cli(*shrink, "--allow-jump")
    assert (len(client["a"]), len(client["b"])) == (0, 0)


@pytest.mark.parametrize("source", ["assign", "add", "file", "save"])
def test_pretrained_weights_have_a_grace_in_which_to_earn_a_score(source, store, tmp_path):
    keys, weights = [1, 2, 3], np.ones((3, 2))
    ads = store.create_sparse("ads", 2, accessor=skv.ClickThrough())
    ads.shrink(now=20_000)
    plain = store.create_sparse("plain", 2)
    plain.assign(keys, weights)
    if source == "file":
        plain.dump(tmp_path / "plain.csv")
        store.load_file("ads", tmp_path / "plain.csv")
    elif source == "save":
        store.save("plain", tmp_path / "save")
        store.load("ads", tmp_path / "save", source="plain", weights_only=True)
    else:
        getattr(ads, source)(keys, weights)
    ads.push([2, 3, 4], np.zeros((3, 2)), click=[0, 1, 0])
    assert [ads.shrink(), ads.shrink(now=20_000 + GRACE - 1)] == [1, 0]
    assert sorted(contents(ads)) == keys
    assert ads.shrink() == 2
    assert list(contents(ads)) == [3]


def test_a_row_that_is_given_its_counts_is_judged_by_them(kv):
    ads = kv.create_sparse("ads", 2, accessor=skv.ClickThrough())
    ads.assign([1, 2], {"weights": np.ones((2, 2)), "show": [[1], [100]]})
    assert ads.shrink() == 1


def test_a_row_that_expires_while_geo_trains_it_has_its_trained_value(servers, client):
    emb = client.create_sparse("emb", 1, expiry=skv.Idle(2), **PLAIN_SGD)
    emb.assign([7], [[100]])
    with skv.Communicator(skv.connect(servers.addresses), "geo", rank=0, world_size=1) as trainer:
        trainer["emb"].push([7, 8], [[1], [1]])
        assert [emb.shrink(), emb.shrink()] == [0, 1]
        trainer.flush()
    assert contents(emb) == {7: [99], 8: [-1]}
