"""Saves in S3. They run on moto, and under `./dev deploy` on SeaweedFS too."""

import contextlib
import itertools
import json
import os
import re
import secrets
import sys
import threading
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import sparsekv as skv
from cluster_support import AT_LENGTH
from copies_support import poll
from s3_support import KEY_ID, SECRET, Proxy, environment, s3_server
from support import PLAIN_SGD, ROOT, Server, Servers, cli, isolated, run, saved, wait_until

KEYS = np.arange(300)


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    kind = os.environ.get("SPARSEKV_TEST_S3", "moto")
    with s3_server(kind, tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.fixture
def proxy(backend, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with Proxy(backend[0]) as running:
        for name, value in (environment(running.endpoint) | {"HOME": str(tmp_path)}).items():
            monkeypatch.setenv(name, value)
        yield running


@pytest.fixture
def url(proxy):
    return f"s3://bucket/{secrets.token_hex(4)}/a b+c&é%20=?#"


def names(backend, url):
    prefix = url.removeprefix("s3://bucket/") + "/"
    pages = backend[1].get_paginator("list_objects_v2").paginate(Bucket="bucket", Prefix=prefix)
    return [each["Key"].removeprefix(prefix) for page in pages for each in page.get("Contents", [])]


def set_version(kv, version, name="emb"):
    kv.create_sparse(name, 2, **PLAIN_SGD).assign(KEYS, np.full((len(KEYS), 2), version))


def save_version(kv, url, version, **options):
    set_version(kv, version)
    return kv.save_all(url, attachment=b"%d" % version, **options)


def version_in(url):
    """Loads the save, which must have one version in all of its rows and its attachment."""
    with skv.LargeScaleKV() as kv:
        version = int(kv.load_all(url))
        assert len(kv["emb"]) == len(KEYS) and (kv["emb"].pull(KEYS) == version).all()
        return version


def test_three_servers_save_in_full_and_in_increments_and_two_load(backend, url, tmp_path):
    keys, generator = np.arange(60_000), np.random.default_rng(0)
    with (
        Servers(tmp_path / "three", 3, "--save-root", url) as three,
        Servers(tmp_path / "two", 2, "--save-root", "s3://bucket/") as two,
        skv.connect(three.addresses) as saver,
        skv.connect(two.addresses) as loader,
    ):
        emb = saver.create_sparse("emb", 32, optimizer=skv.Adam())
        emb.push(keys, generator.normal(size=(len(keys), 32)))
        saver.save_all("ckpt")
        for step in range(2):
            emb.push(keys[:100], np.ones((100, 32)))
            emb.erase([1000 + step])
            result = saver.save_all(f"{url}/ckpt", incremental=True, attachment=b"")
            assert (result.rows_written, result.fallbacks) == (100, [])
        assert loader.load_all(Path(url, "ckpt")) == b""
        for store, name in (saver, "saver"), (loader, "loader"):
            store.save_all(f"{url}/{name}")
        cli("diff", f"{url}/saver", f"{url}/loader")
        cli("verify", f"{url}/ckpt")
        for outside in "s3://other/x", f"{url}-2", tmp_path:
            with pytest.raises(PermissionError, match="--save-root"):
                saver.save_all(outside)
        with pytest.raises(ValueError, match=r"\.\."):
            saver.save_all("../x")

        # A full save leaves nothing of those before it, and a deletion only an empty manifest.
        saver.save_all("ckpt")
        left = names(backend, f"{url}/ckpt")
        assert left[:2] == ["manifest-0000000000000004.json", "manifest.json"]
        assert len({re.match(r"part-\w+", name)[0] for name in left[2:]}) == 1
        saver.delete_save("ckpt")
        assert names(backend, f"{url}/ckpt") == ["manifest-0000000000000005.json"]
        with pytest.raises(skv.FileError, match="no save at s3://"):
            saver.load_all("ckpt")


def test_a_server_with_a_local_save_root_keeps_its_credentials_to_itself(url, client):
    with pytest.raises(PermissionError, match="--save-root"):
        client.save_all(url)


def test_the_command_line_a_follower_and_pytorch_take_a_url(url, kv, tmp_path):
    import torch

    import sparsekv.torch as skt

    with skv.open(url, follow=True) as follower:
        for version in 1, 2:
            save_version(kv, url, version, incremental=True)
            wait_until(lambda v=version: follower.attachment == b"%d" % v)
            assert (follower["emb"].pull(KEYS) == version).all()
    assert "emb" in cli("inspect", url).stdout
    cli("dump", url, "emb", tmp_path / "emb.csv")
    cli("load", url, "copy", tmp_path / "emb.csv")
    cli("save", url, tmp_path / "local")
    assert saved(tmp_path / "local", "copy") == saved(url) == {key: [2, 2] for key in KEYS}

    model = torch.nn.Sequential(skt.Embedding(kv["emb"]), torch.nn.Linear(2, 1))
    skt.save_checkpoint(kv, url, {"model": model.state_dict()})
    assert skt.check_save(model, url) == []
    model.load_state_dict(skt.load_checkpoint(kv, url)["model"])


def test_a_save_can_be_downloaded_and_uploaded(backend, url, kv, tmp_path):
    prefix, s3 = url.removeprefix("s3://bucket/"), backend[1]
    save_version(kv, url, 1)
    (tmp_path / "down").mkdir()
    for name in names(backend, url):
        s3.download_file("bucket", f"{prefix}/{name}", tmp_path / "down" / name)
    assert version_in(tmp_path / "down") == 1

    def upload(folder):
        for file in (tmp_path / "up").iterdir():
            s3.put_object(Bucket="bucket", Key=f"{folder}/{file.name}", Body=file.read_bytes())

    def is_refused_after_an_upload():
        upload(prefix)
        try:
            return not version_in(url)
        except skv.Error as error:
            return "has two saves" in str(error)

    save_version(kv, tmp_path / "up", 2)
    upload(f"{prefix}/new")
    assert version_in(f"{url}/new") == 2
    save_version(kv, f"{url}/new", 3)
    assert version_in(f"{url}/new") == 3
    # S3's times are in whole seconds.
    wait_until(is_refused_after_an_upload)


def test_an_older_save_copied_over_a_newer_one_is_refused(backend, url, kv):
    key = url.removeprefix("s3://bucket/") + "/manifest-0000000000000001.json"
    save_version(kv, url, 1)
    older = backend[1].get_object(Bucket="bucket", Key=key)["Body"].read()
    save_version(kv, url, 2)

    def loads_after_a_copy():
        backend[1].put_object(Bucket="bucket", Key=key, Body=older)
        return version_in(url) == 2

    # S3's times are in whole seconds.
    with pytest.raises(skv.Error, match="has two saves"):
        poll(lambda: not loads_after_a_copy(), 20)


@pytest.mark.parametrize("incremental", [False, True])
def test_the_last_good_save_loads_wherever_the_savers_are_killed(proxy, url, tmp_path, incremental):
    outcomes = []
    with (
        Servers(tmp_path, 3, "--save-root", url) as servers,
        skv.connect(servers.addresses) as kv,
        ThreadPoolExecutor() as pool,
    ):
        for fatal in itertools.count(step=1 if AT_LENGTH else 4):
            counter, reached, killed = itertools.count(), threading.Event(), threading.Event()

            def handle(request, counter=counter, fatal=fatal, reached=reached, killed=killed):
                response = request.forward()
                if next(counter) == fatal:
                    reached.set()
                    killed.wait(60)
                request.reply(*response)

            save_version(kv, f"{url}/{fatal}", 1)
            with proxy.handling(handle):
                saving = pool.submit(save_version, kv, f"{url}/{fatal}", 2, incremental=incremental)
                saving.add_done_callback(lambda _, reached=reached: reached.set())
                reached.wait(60)
                if saving.done():
                    break
                for server in servers:
                    server.kill()
                killed.set()
            outcomes.append(version_in(f"{url}/{fatal}"))
            for server in servers:
                server.start()
            # The client may start over, but must not claim a save that is not there.
            assert saving.exception() or version_in(f"{url}/{fatal}") == 2
            save_version(kv, f"{url}/{fatal}", 3)
            assert version_in(f"{url}/{fatal}") == 3
    assert saving.result().fallbacks == []
    assert outcomes == sorted(outcomes) and (outcomes[0], outcomes[-1]) == (1, 2)
    print(f"{len(outcomes)} kills, of which {outcomes.count(1)} left the old save")


def cut_short(request):
    status, headers, body = request.forward()
    request.reply(status, {"Content-Length": len(body)} | headers, body[: len(body) // 2])
    request.close_connection = True


def shortened(request):
    """As cut_short, but the length agrees with the body. Only reads of objects are changed."""
    status, headers, body = request.forward()
    request.reply(status, headers, body[:-1] if "Range" in request.headers else body)


def unanswered(request):
    request.forward()
    request.close_connection = True


def timed_out(request):
    request.forward()
    request.rfile.read()
    request.close_connection = True


FAULTS = {
    "500": lambda request: request.refuse(500, "InternalError"),
    "500 once applied": lambda request: (request.forward(), request.refuse(500, "InternalError")),
    "503": lambda request: request.refuse(503, "SlowDown"),
    "409": lambda request: request.refuse(409, "ConditionalRequestConflict"),
    **{fault.__name__: fault for fault in (cut_short, shortened, unanswered, timed_out)},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_in_any_request_is_retried(backend, proxy, url, kv, monkeypatch, fault):
    monkeypatch.setenv("SPARSEKV_S3_TIMEOUT", "1")
    failed, faults = set(), []

    def fail_every_other_try(request):
        identity = request.command, request.path
        # A timeout takes seconds, so only the requests that move the save get one.
        is_spared = fault == "timed_out" and not (request.commits or ".safe" in request.name)
        if identity in failed or is_spared:
            failed.discard(identity)
            return request.pass_on()
        failed.add(identity)
        faults.append(identity)
        return FAULTS[fault](request)

    save_version(kv, url, 1)
    with proxy.handling(fail_every_other_try):
        save_version(kv, url, 2, incremental=True)
        assert version_in(url) == 2
    assert len(faults) >= 4
    assert [name for name in names(backend, url) if re.match("manifest-|pending", name)] == [
        "manifest-0000000000000002.json"
    ]


def test_an_outage_from_any_request_on_leaves_a_whole_save(proxy, url, kv, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    outcomes = []
    for last in itertools.count():
        counter = itertools.count()

        def handle(request, counter=counter, last=last):
            number = next(counter)
            if number < last:
                return request.pass_on()
            return FAULTS["500 once applied" if number == last else "503"](request)

        save_version(kv, f"{url}/{last}", 1)
        with proxy.handling(handle):
            try:
                save_version(kv, f"{url}/{last}", 2)
                acknowledged = True
            except skv.FileError as error:
                assert "s3://bucket/" in str(error) and "attempts" in str(error)
                acknowledged = False
        outcomes.append((acknowledged, version_in(f"{url}/{last}")))
        if next(counter) <= last:
            break
    assert set(outcomes) == {(False, 1), (False, 2), (True, 2)}


def test_a_manifest_that_arrives_after_its_save_gave_up_has_its_parts(proxy, url, kv, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    late = []

    def hold_back(request):
        if not request.commits:
            return request.pass_on()
        late.append(request)
        request.close_connection = True
        return request.refuse(504, "GatewayTimeout")

    save_version(kv, url, 1)
    with proxy.handling(hold_back), pytest.raises(skv.FileError, match="old save or the new"):
        save_version(kv, url, 2)
    assert version_in(url) == 1
    late[0].forward()
    assert version_in(url) == 2


def test_a_server_that_ignores_conditional_writes_is_refused(backend, proxy, url, kv):
    def ignore_conditions(request):
        if "If-None-Match" in request.headers and request.forward()[0] in (200, 412):
            return request.reply(200, {}, b"")
        return request.pass_on()

    with proxy.handling(ignore_conditions), pytest.raises(skv.Error, match="conditional writes"):
        save_version(kv, url, 1)
    assert names(backend, url) == []


def test_saves_at_once_never_mix_and_none_is_lost(proxy, url):
    # Every saver has read the same manifest before any commits. Later tries run freely.
    def racing(savers):
        together, arrivals = threading.Barrier(savers), itertools.count()

        def handle(request):
            if request.commits and next(arrivals) < savers:
                together.wait(60)
            request.pass_on()

        return proxy.handling(handle)

    def save(number, whole):
        with skv.LargeScaleKV() as kv:
            if whole:
                return save_version(kv, url, number)
            set_version(kv, number, f"v{number}")
            return kv.save(f"v{number}", url)

    with ThreadPoolExecutor(4) as pool:
        for whole in True, False:
            with racing(4):
                list(pool.map(save, range(4), [whole] * 4))
            assert version_in(url) in range(4)
    assert [saved(url, f"v{number}")[0][0] for number in range(4)] == [0, 1, 2, 3]


@pytest.mark.parametrize("later_saves", [1, 3])
def test_a_save_that_froze_for_an_hour_is_cleared_away_and_fails(backend, proxy, url, later_saves):
    frozen, thawed, old_names = threading.Event(), threading.Event(), []

    def handle(request):
        if request.commits and not frozen.is_set():
            old_names.extend(names(backend, url))
            frozen.set()
            thawed.wait(60)
        status, headers, body = request.forward()
        for name in old_names:
            body = re.sub(rb"(%b</Key>.*?<LastModified>)\d+" % name.encode(), rb"\g<1>2001", body)
        request.reply(status, headers, body)

    with skv.LargeScaleKV() as first, skv.LargeScaleKV() as second, proxy.handling(handle):
        set_version(first, 1)
        saving = first.save_all(url, attachment=b"1", wait=False)
        frozen.wait(60)
        for _ in range(later_saves):
            save_version(second, url, 2)
        assert old_names and not set(old_names) & set(names(backend, url))
        thawed.set()
        with pytest.raises(skv.Error, match="abandoned"):
            saving.result()
    assert version_in(url) == 2


CONFIG = "\ufeff[profile other]\r\nregion=x\r\n[profile team]\r\n# Ours.\r\nendpoint_url = {}\r\n"
KEYS_FILE = f"[team]\naws_access_key_id={KEY_ID}\nAWS_SECRET_ACCESS_KEY = {SECRET} \n"


def test_the_endpoint_and_credentials_come_from_a_profile(proxy, url, kv, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(ValueError, match="no credentials"):
        save_version(kv, url, 1)
    monkeypatch.setenv("AWS_PROFILE", "team")
    with pytest.raises(ValueError, match='profile "team"'):
        save_version(kv, url, 1)
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(CONFIG.format(proxy.endpoint + "/"))
    (tmp_path / ".aws/credentials").write_text(KEYS_FILE)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    # A mistake in reading the profile would send the request to AWS, so it could go nowhere.
    monkeypatch.setenv("https_proxy", proxy.endpoint)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    save_version(kv, url, 1)
    assert version_in(url) == 1
    (tmp_path / ".aws/credentials").write_text(KEYS_FILE + "role_arn = other\n")
    with pytest.raises(ValueError, match="role_arn"):
        kv.load_all(url)


def test_a_web_identity_gets_credentials_and_renews_them(proxy, url, kv, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "jwt"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/saver")
    (tmp_path / "jwt").write_text("first+jwt\n")
    shown = []

    def handle(request):
        if request.command == "POST":
            form = dict(urllib.parse.parse_qsl(request.body.decode()))
            assert form["RoleArn"].endswith("role/saver")
            shown.append(form["WebIdentityToken"])
            keys = {"AccessKeyId": KEY_ID, "SecretAccessKey": SECRET, "SessionToken": shown[-1]}
            text = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
            for tag in "Credentials", f"{form['Action']}Result", f"{form['Action']}Response":
                text = f"<{tag}>{text}</{tag}>"
            return request.reply(200, {}, text.encode())
        if request.commits and request.headers["x-amz-security-token"] == "first+jwt":
            (tmp_path / "jwt").write_text("second")
            return request.refuse(400, "ExpiredToken")
        return request.pass_on()

    if os.environ.get("SPARSEKV_TEST_S3") == "seaweedfs":
        pytest.skip("SeaweedFS accepts only the session tokens that it has issued")
    with proxy.handling(handle):
        save_version(kv, url, 1)
        assert shown == ["first+jwt", "second"]
        assert version_in(url) == 1


def test_credentials_are_never_logged_or_stored(backend, proxy, url, tmp_path, monkeypatch, capfd):
    errors = []
    with Servers(tmp_path, 1, "--save-root", url) as servers, skv.connect(servers.addresses) as kv:
        save_version(kv, "save", 1)

        def echo(request):
            text = f"<Error><Code>AccessDenied</Code><Request>{request.headers}</Request></Error>"
            request.reply(403, {}, text.encode())

        for path, cause in ("save", "AccessDenied"), (f"s3://{KEY_ID}:{SECRET}@bucket/x", "BUCKET"):
            with proxy.handling(echo), pytest.raises(skv.Error, match=cause) as caught:
                kv.save_all(path)
            errors.append(str(caught.value))
    prefix = url.removeprefix("s3://bucket/")
    stored = [
        backend[1].get_object(Bucket="bucket", Key=f"{prefix}/{name}")["Body"].read()
        for name in names(backend, url)
    ]
    stored += [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    everything = b"".join([*stored, json.dumps([errors, *capfd.readouterr()]).encode()])
    assert KEY_ID.encode() not in everything and SECRET.encode() not in everything


def test_errors_name_their_cause(proxy, kv, monkeypatch):
    with pytest.raises(skv.FileError, match="NoSuchBucket"):
        kv.load_all("s3://missing/x")
    moved = 301, {"x-amz-bucket-region": "eu-west-1"}, b""
    with proxy.handling(lambda r: r.reply(*moved)), pytest.raises(skv.FileError, match="eu-west-1"):
        kv.load_all("s3://bucket/x")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "127.0.0.1:9000")
    with pytest.raises(ValueError, match="https://"):
        kv.load_all("s3://bucket/x")


@pytest.mark.unsanitized
def test_uploads_run_side_by_side_and_a_slow_s3_takes_no_more_memory(proxy, url, tmp_path):
    lock, running, most = threading.Condition(), [], []

    def slow(request):
        if request.command == "PUT" and request.name.startswith("part-"):
            with lock:
                running.append(request)
                most.append(len(running))
                lock.notify_all()
                lock.wait_for(lambda: len(running) > 9, 0.3)
                running.remove(request)
        request.pass_on()

    server = Server("--dir", tmp_path / "data", "--memory", "64MiB", "--save-root", url)
    with contextlib.ExitStack() as stack, skv.connect(server.address) as kv:
        stack.callback(server.kill)
        emb = kv.create_sparse("emb", 256, **PLAIN_SGD)
        for keys in np.arange(200_000).reshape(-1, 2000):
            emb.assign(keys, np.ones((2000, 256)))
        status = Path(f"/proc/{server.process.pid}/status")
        before = int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1])
        with proxy.handling(slow):
            assert kv.save_all("save").bytes_written > 200e6
        assert int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) < before + 64 * 1024
    assert 4 <= max(most) <= 9


@pytest.mark.deploy
@pytest.mark.timeout(1800)
def test_all_of_these_pass_on_seaweedfs():
    command = [sys.executable, "-m", "pytest", "-q", "-rP", __file__]
    env = {"SPARSEKV_TEST_S3": "seaweedfs", "SPARSEKV_TORTURE": "1"}
    print(run(isolated(command), env=env, cwd=ROOT, timeout=1700).stdout)
