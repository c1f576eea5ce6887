"""paddle_job FILE OUTPUT THREADS: PaddlePaddle's server and trainer fit a factorization machine.

OUTPUT gets the table and, in `seconds`, the time that training took. Paddle looks for addresses by
itself, so start this in a network namespace of its own.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

BATCH = 256
FACTORS = 16
LR = 0.05
INITIAL_G2SUM = 3
INITIAL_RANGE = 0.01


def raise_loopback() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("this needs a network namespace that has only loopback")
    set_flags, up_and_running = 0x8914, 0x41
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up_and_running))


def launch() -> None:
    raise_loopback()
    os.chdir(sys.argv[2])  # Paddle leaves files where it runs.
    common = os.environ | {
        "PADDLE_PSERVERS_IP_PORT_LIST": "127.0.0.1:36011",
        "PADDLE_TRAINER_ENDPOINTS": "127.0.0.1:36012",
        "PADDLE_TRAINERS_NUM": "1",
        "PADDLE_TRAINER_ID": "0",
        "POD_IP": "127.0.0.1",
        "CPU_NUM": sys.argv[3],
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, *sys.argv]
    serving = {"TRAINING_ROLE": "PSERVER", "PADDLE_PORT": "36011"}
    training = {"TRAINING_ROLE": "TRAINER", "PADDLE_PORT": "36012"}
    with subprocess.Popen(command, env=common | serving) as server:
        try:
            subprocess.run(command, env=common | training, check=True, timeout=900)
        finally:
            server.kill()


def play_role(file: str, output: str, threads: int) -> None:
    import paddle
    from paddle.distributed import fleet

    paddle.enable_static()
    fleet.init(is_collective=False)
    # All ids share one slot, which takes the fewest operators.
    ids, label, show = inputs = [
        paddle.static.data(name, [-1, 1], "int64", lod_level=int(name == "ids"))
        for name in ("ids", "label", "show")
    ]
    shows, clicks = (paddle.cast(each, "float32") for each in (show, label))
    rows = paddle.static.nn.sparse_embedding(
        ids,
        size=[1, 1 + FACTORS],
        entry=paddle.distributed.ShowClickEntry(shows.name, clicks.name),
        param_attr=paddle.ParamAttr(name="emb"),
    )
    sums, squares = (paddle.static.nn.sequence_pool(x, "sum") for x in (rows, paddle.square(rows)))
    pairs = (paddle.square(sums) - squares)[:, 1:].sum(axis=1, keepdim=True)
    bias = paddle.static.create_parameter([1], "float32", is_bias=True)
    logits = sums[:, :1] + pairs / 2 + bias
    loss = paddle.nn.functional.binary_cross_entropy_with_logits(logits, clicks)

    table = {
        "sparse_accessor_class": "DownpourUnitAccessor",
        "sparse_shard_num": 4,
        "sparse_embedx_dim": FACTORS,
        "sparse_embedx_threshold": 0,
    }
    for part in ("embed", "embedx"):
        table[f"{part}_sparse_optimizer"] = "std_adagrad"
        table[f"{part}_sparse_learning_rate"] = LR
        table[f"{part}_sparse_initial_g2sum"] = INITIAL_G2SUM
        table[f"{part}_sparse_initial_range"] = INITIAL_RANGE
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    strategy.fleet_desc_configs = {"emb": table, "use_cvm": False}
    fleet.distributed_optimizer(paddle.optimizer.Adam(0.01), strategy).minimize(loss)
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
        return

    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    fleet.init_worker()
    dataset = paddle.distributed.InMemoryDataset()
    dataset.init(batch_size=BATCH, use_var=inputs, pipe_command="cat", thread_num=threads)
    dataset.set_filelist([file])
    dataset.load_into_memory()
    dataset.local_shuffle()
    start = time.perf_counter()
    executor.train_from_dataset(paddle.static.default_main_program(), dataset)
    seconds = time.perf_counter() - start
    fleet.save_one_table(0, output, 0)
    (Path(output) / "seconds").write_text(str(seconds))
    fleet.stop_worker()


if __name__ == "__main__":
    if "TRAINING_ROLE" in os.environ:
        play_role(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    else:
        launch()
