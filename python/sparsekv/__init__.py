"""Embedding tables of any size, in this process or on servers.

    import sparsekv as skv

    kv = skv.LargeScaleKV("data", memory="8GiB")  # or skv.connect("ps0:7070,ps1:7070")
    emb = kv.create_sparse("emb", dim=16, optimizer=skv.Adagrad(lr=0.05))
    rows = emb.pull(keys)
    emb.push(keys, grads)

sparsekv.torch has the PyTorch modules, and sparsekv.ray runs servers on Ray.
"""

from sparsekv import _native, fleet
from sparsekv._arrays import hash_keys
from sparsekv._communicator import Communicator, Message
from sparsekv._errors import (
    AccessError,
    ArgumentError,
    ArgumentTypeError,
    DataLossError,
    DeadlineError,
    Error,
    FileError,
    FullError,
    UnavailableError,
    UnknownVariableError,
)
from sparsekv._federated import FLCommunicator, FLStrategy
from sparsekv._monitor import Monitor
from sparsekv._open import Client, LargeScaleKV, ReadOnlyStore, connect, open
from sparsekv._optimizers import (
    FTRL,
    SGD,
    Adagrad,
    Adam,
    AdamD2Sum,
    AdamW,
    Optimizer,
    PaddleAdagrad,
    PaddleAdagradV2,
    PaddleAdam,
    PaddleSharedAdam,
    PaddleStdAdagrad,
    RowwiseAdagrad,
    Summary,
)
from sparsekv._pipeline import HeterClient, MicroBatch
from sparsekv._plans import Lookup, Plan
from sparsekv._results import BackgroundError, SaveResult, StoreStats, VariableStats
from sparsekv._spec import (
    Admission,
    ClickThrough,
    Constant,
    Idle,
    Initializer,
    MinCount,
    Normal,
    Probability,
    Spec,
    TruncatedNormal,
    Uniform,
)
from sparsekv._store import Store
from sparsekv._variables import DenseVariable, SparseVariable, Variable

__version__: str = _native.version

__all__ = [
    "FTRL",
    "SGD",
    "AccessError",
    "Adagrad",
    "Adam",
    "AdamD2Sum",
    "AdamW",
    "Admission",
    "ArgumentError",
    "ArgumentTypeError",
    "BackgroundError",
    "ClickThrough",
    "Client",
    "Communicator",
    "Constant",
    "DataLossError",
    "DeadlineError",
    "DenseVariable",
    "Error",
    "FLCommunicator",
    "FLStrategy",
    "FileError",
    "FullError",
    "HeterClient",
    "Idle",
    "Initializer",
    "LargeScaleKV",
    "Lookup",
    "Message",
    "MicroBatch",
    "MinCount",
    "Monitor",
    "Normal",
    "Optimizer",
    "PaddleAdagrad",
    "PaddleAdagradV2",
    "PaddleAdam",
    "PaddleSharedAdam",
    "PaddleStdAdagrad",
    "Plan",
    "Probability",
    "ReadOnlyStore",
    "RowwiseAdagrad",
    "SaveResult",
    "SparseVariable",
    "Spec",
    "Store",
    "StoreStats",
    "Summary",
    "TruncatedNormal",
    "UnavailableError",
    "Uniform",
    "UnknownVariableError",
    "Variable",
    "VariableStats",
    "connect",
    "fleet",
    "hash_keys",
    "open",
]
