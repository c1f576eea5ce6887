"""Servers that come back without their rows, or that belong to another cluster."""

import shutil

import pytest

import sparsekv as skv
from cluster_support import (
    KEYS,
    ONES,
    back_up,
    common_catalog,
    create_filled,
    directory_of,
    plain_call,
    restart_on,
    values,
)
from support import PLAIN_SGD, Servers, saved

each_server = pytest.mark.parametrize("victim", [0, 1])


def assert_refuses_all(kv, server):
    """Checks that each kind of call raises an error that names the server and the ways out."""
    calls = [
        lambda: kv.create_sparse("emb", 1, **PLAIN_SGD),
        lambda: kv.create_sparse("new", 1),
        lambda: kv.pull({"emb": KEYS}),
        lambda: kv.push({"emb": (KEYS, ONES)}),
        lambda: kv.save_all("save"),
        lambda: kv.load("emb", "save"),
        lambda: kv.drop("emb"),
        kv.stats,
    ]
    message = f"{server.address} has lost rows.*load_all.*accept_loss"
    for call in calls:
        with pytest.raises(skv.DataLossError, match=message):
            call()


@each_server
def test_a_blank_server_is_an_error_for_old_and_new_clients(servers, client, victim, tmp_path):
    create_filled(client)
    client.save_all("save")
    restart_on(servers[victim])
    with skv.connect(servers.addresses) as restarted_trainer:
        assert_refuses_all(restarted_trainer, servers[victim])
    assert_refuses_all(client, servers[victim])
    assert saved(tmp_path / "save") == {key: [1] for key in KEYS}

    for server in servers:
        server.kill()
        server.start()
    with skv.connect(servers.addresses) as later:
        assert_refuses_all(later, servers[victim])


@pytest.mark.parametrize("victims", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize("other_has_noticed", [False, True])
def test_after_one_clients_load_all_both_go_on(servers, client, victims, other_has_noticed):
    emb = create_filled(client)
    client.save_all("save")
    with skv.connect(servers.addresses) as other:
        others_emb = other["emb"]
        others_emb.push(KEYS, -10 * ONES)
        for victim in victims:
            restart_on(servers[victim])
        if other_has_noticed:
            with pytest.raises(skv.DataLossError):
                others_emb.pull(KEYS)
        client.load_all("save")
        others_emb.push(KEYS, -ONES)
        emb.push(KEYS, -ONES)
        assert values(emb) == values(others_emb) == {3}
    assert common_catalog(servers).keys() == {"emb"}


@each_server
def test_accept_loss_lets_every_client_go_on_without_the_lost_rows(servers, client, victim):
    emb = create_filled(client)
    emb.configure(optimizer=skv.SGD(lr=2))
    [survivors] = plain_call(servers[1 - victim], "Stats").variables
    restart_on(servers[victim])
    with skv.connect(servers.addresses) as other:
        other.accept_loss()
    assert 0 < len(emb) == survivors.rows < len(KEYS)
    emb.push(KEYS, -ONES)
    weights = sorted(emb.pull(KEYS).ravel())
    assert weights == [2] * (len(KEYS) - survivors.rows) + [3] * survivors.rows

    for server in servers:
        server.kill()
        server.start()
    assert values(emb) == {2, 3}
    restart_on(servers[victim])
    assert_refuses_all(client, servers[victim])


def test_accept_loss_does_no_harm_if_nothing_is_lost(client):
    emb = create_filled(client)
    client.accept_loss()
    assert values(emb) == {1}


@pytest.mark.parametrize("founded_anew", [False, True])
def test_a_living_client_notices_that_all_servers_are_blank(servers, client, founded_anew):
    create_filled(client)
    client.save_all("save")
    for server in servers:
        restart_on(server)
    if founded_anew:
        with skv.connect(servers.addresses) as newcomer:
            create_filled(newcomer, value=5)
    assert_refuses_all(client, servers[0])
    client.accept_loss()
    assert values(create_filled(client)) == ({6} if founded_anew else {1})


@each_server
@pytest.mark.parametrize("missed", ["push", "create", "configure", "drop"])
def test_an_old_copy_of_a_directory_is_a_loss(servers, client, victim, missed, tmp_path):
    emb = create_filled(client)
    create_filled(client, "spare")
    client.save_all("save")
    copy = back_up(servers[victim], tmp_path / "copy")
    {
        # Only the second push tells the other servers that the first has reached them all.
        "push": lambda: [emb.push(KEYS, ONES) for _ in range(2)],
        "create": lambda: client.create_sparse("late", 1),
        "configure": lambda: emb.configure(optimizer=skv.Adam()),
        "drop": lambda: client.drop("spare"),
    }[missed]()
    specs = {name: stats.spec for name, stats in client.stats().variables.items()}
    restart_on(servers[victim], copy)
    with skv.connect(servers.addresses) as fresh:
        assert_refuses_all(fresh, servers[victim])
    assert_refuses_all(client, servers[victim])

    client.accept_loss()
    assert {name: stats.spec for name, stats in client.stats().variables.items()} == specs
    client.load_all("save")
    assert values(emb) == {1}
    assert common_catalog(servers).keys() == specs.keys() | {"spare"}


@each_server
def test_a_server_that_gets_its_directory_back_has_lost_nothing(servers, client, victim, tmp_path):
    emb = create_filled(client)
    copy = back_up(servers[victim], tmp_path / "copy")
    restart_on(servers[victim])
    assert_refuses_all(client, servers[victim])
    restart_on(servers[victim], copy)
    assert values(emb) == {1}


@pytest.fixture
def strangers(tmp_path):
    """Another cluster, with the same count and the same variable."""
    (tmp_path / "strangers").mkdir()
    with Servers(tmp_path / "strangers", 2) as group:
        with skv.connect(group.addresses) as kv:
            create_filled(kv, value=7)
        yield group


def test_an_address_of_another_cluster_is_refused(servers, client, strangers):
    emb = create_filled(client)
    for mix in [(servers[0], strangers[1]), (strangers[0], servers[1])]:
        with pytest.raises(skv.Error, match="another cluster") as refusal:
            skv.connect([server.address for server in mix])
        assert all(server.address in str(refusal.value) for server in mix)
    assert values(emb) == {1}
    with skv.connect(strangers.addresses) as kv:
        assert values(kv["emb"]) == {7}


@pytest.mark.parametrize("victims", [[0], [1], [0, 1]], ids=str)
def test_a_directory_of_another_cluster_is_refused(servers, client, strangers, victims):
    emb = create_filled(client)
    client.save_all("save")
    for victim in victims:
        strangers[victim].kill()
        restart_on(servers[victim], directory_of(strangers[victim]))
    # The last two would destroy the other cluster's rows.
    for call in [
        lambda: emb.pull(KEYS),
        lambda: emb.push(KEYS, ONES),
        lambda: client.load_all("save"),
        client.accept_loss,
    ]:
        with pytest.raises(skv.Error, match=r"another cluster.*--dir"):
            call()
    if len(victims) == 1:
        with pytest.raises(skv.Error, match="another cluster"):
            skv.connect(servers.addresses)


def test_stopped_directories_of_two_clusters_do_not_open_as_one(
    servers, client, strangers, tmp_path
):
    create_filled(client)
    for server in [*servers, *strangers]:
        server.kill()
    shutil.copytree(directory_of(servers[0]), tmp_path / "mix/server-0")
    shutil.copytree(directory_of(strangers[1]), tmp_path / "mix/server-1")
    with pytest.raises(skv.Error, match="cluster"):
        skv.open(tmp_path / "mix", memory="64MiB").close()
