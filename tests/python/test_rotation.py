"""Tokens that can only read, and tokens and certificates that change under a running server."""

import shutil
from functools import partial

import grpc
import numpy as np
import pytest

import sparsekv as skv
from cluster_support import KEYS, ONES, create_filled, values
from copies_support import Cluster, Etcd, poll
from support import Servers, run
from test_operations import METHODS, codes


def replace(path, text):
    """As Kubernetes does, so that nobody reads half of it."""
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)
    return path


def is_refused(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except (PermissionError, ConnectionError):
        return True
    return False


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_token_for_reading_reads_everything_and_changes_nothing(tmp_path, shared_memory):
    flags = ["--token-file", replace(tmp_path / "all", "all")]
    flags += ["--read-token-file", replace(tmp_path / "read", "one\ntwo\n")]
    with (
        Servers(tmp_path, 2, *flags) as servers,
        # It comes first, and so meets servers that no client has brought together yet.
        skv.connect(servers.addresses, token="two", shared_memory=shared_memory) as reader,
        skv.connect(servers.addresses, token="all") as writer,
    ):
        create_filled(writer)
        writer.save_all("save")
        emb = reader["emb"]
        emb.prefetch(KEYS)
        assert values(emb) == {1} and len(emb) == sum(len(keys) for keys, _ in emb.scan())
        for change in (
            lambda: emb.push(KEYS, ONES),
            lambda: emb.erase(np.arange(2_000_000)),
            lambda: emb.configure(optimizer=skv.Adam()),
            emb.shrink,
            lambda: reader.create_sparse("new", 1),
            lambda: reader.drop("emb"),
            lambda: reader.save_all("other"),
            lambda: reader.load_all("save"),
            lambda: reader.delete_save("save"),
            reader.accept_loss,
            lambda: skv.Communicator(reader, "sync", rank=0, world_size=1).start(),
        ):
            with pytest.raises(PermissionError, match="can only read"):
                change()
        assert values(writer["emb"]) == {1} and writer.variables() == ["emb"]
        allowed = {
            method.rpartition("/")[2]
            for method in METHODS
            if codes(grpc.insecure_channel(servers[0].address), "one", [method])
            != {"PERMISSION_DENIED"}
        }
        reading = "Hello Stats Read Show Prefetch Scan Exchange Check Watch ServerReflectionInfo"
        assert allowed == set(reading.split())


def test_a_token_is_replaced_while_a_client_and_the_servers_go_on(tmp_path):
    token, own = replace(tmp_path / "token", "old"), replace(tmp_path / "client", "old")
    options = {"flags": ["--token-file", token], "client_flags": ["--token-file", own]}
    with (
        Etcd(tmp_path) as etcd,
        Cluster(tmp_path, etcd, **options) as cluster,
        cluster.fill(2).connect(token_file=own) as kv,
        cluster.connect(token="old") as left_behind,
    ):
        emb = create_filled(kv)
        old_handle = left_behind["emb"]
        assert values(old_handle) == {1}

        def all_accept(text):
            hello = ["/sparsekv.v1.ParameterServer/Hello"]
            answers = [codes(grpc.insecure_channel(each.address), text, hello) for each in cluster]
            emb.pull(KEYS)
            is_refused(old_handle.pull, KEYS)
            return {"UNAUTHENTICATED"} not in answers

        # A marker in each edition shows when every server has read it.
        for edition in "old\nnew\nfirst", "new\nold\nsecond":
            replace(token, edition)
            poll(partial(all_accept, edition.split()[-1]))
            replace(own, "new")
        replace(token, "new\nthird")
        poll(lambda: all_accept("third"))
        # This client has a stream open, which the old token began.
        assert is_refused(old_handle.pull, KEYS)
        emb.push(KEYS, -ONES)

        replace(token, "")
        poll(lambda: all_accept("new") and "has no token" in cluster[0].log())
        assert cluster.status()["healthy"] and values(emb) == {2}
        assert not any("dropped" in each.log() for each in cluster)


def test_certificates_are_replaced_on_both_sides_without_a_restart(tmp_path):
    for name in "old", "new":
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        names = f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.2"
        run(f"{request} {names} -keyout {name}.key -out {name}.pem".split(), cwd=tmp_path)

    def files(name):
        pem = tmp_path / f"{name}.pem"
        return {"tls_ca": pem, "tls_cert": pem, "tls_key": tmp_path / f"{name}.key"}

    def use(name, suffix):
        shutil.copy(tmp_path / f"{name}.{suffix}", tmp_path / f"now.{suffix}")

    use("old", "pem")
    use("old", "key")
    flags = [f"--{flag.replace('_', '-')}={path}" for flag, path in files("now").items()]
    with Servers(tmp_path, 1, *flags) as servers:

        def admits(name):
            return not is_refused(skv.connect, servers.addresses, timeout=1, **files(name))

        with skv.connect(servers.addresses, **files("now")) as kv:
            emb = create_filled(kv)
            # Until the key fits the certificate again, the old pair stays in use.
            use("new", "key")
            assert admits("old") and not admits("new") and values(emb) == {1}
            use("new", "pem")
            poll(lambda: admits("new"))
            assert not admits("old")
            servers[0].kill()
            servers[0].start()
            poll(lambda: not is_refused(values, emb))
