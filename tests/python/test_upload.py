"""What a client sends to its servers when it loads a file of its own."""

import contextlib
import socket
import threading

import numpy as np

import sparsekv as skv
from support import Servers


@contextlib.contextmanager
def counting_proxy(address, sent):
    """Passes one connection on to the address, and appends the size of each piece to `sent`."""

    def copy(source, target, sizes):
        with contextlib.suppress(OSError):
            while piece := source.recv(1 << 20):
                sizes.append(len(piece))
                target.sendall(piece)
            target.shutdown(socket.SHUT_WR)

    def serve():
        host, port = address.split(":")
        with listener.accept()[0] as near, socket.create_connection((host, int(port))) as far:
            (replies := threading.Thread(target=copy, args=[far, near, []], daemon=True)).start()
            copy(near, far, sent)
            replies.join()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def test_each_server_is_sent_only_its_own_rows(tmp_path):
    rows = np.arange(20_000, dtype=np.float32).repeat(64).reshape(-1, 64)
    np.save(tmp_path / "rows.npy", rows)
    sent = [[], [], []]
    with Servers(tmp_path, 3) as servers, contextlib.ExitStack() as stack:
        proxies = map(counting_proxy, [server.address for server in servers], sent)
        with skv.connect([*map(stack.enter_context, proxies)]) as client:
            client.create_sparse("emb", 64, optimizer=skv.SGD())
            emb = client.load_file("emb", tmp_path / "rows.npy")
            shares = [sum(sizes) / rows.nbytes for sizes in sent]
            assert (emb.pull(range(20_000)) == rows).all()
    assert all(0.3 < share < 0.4 for share in shares), shares
