"""Lightning checkpoints whose rows the store saves, so that tables of any size fit.

trainer = lightning.Trainer(plugins=[sparsekv.lightning.CheckpointIO(kv)])
"""

import io
import json
import os
import pickle
import posixpath
import secrets
import warnings
import zipfile
from pathlib import Path
from typing import Any, NoReturn

try:
    from lightning.fabric.plugins import TorchCheckpointIO
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "sparsekv.lightning needs Lightning: pip install lightning"
    ) from error
import torch

from sparsekv._arrays import PathLike, as_save_path
from sparsekv._errors import ArgumentError, Error, FileError
from sparsekv._store import Store
from sparsekv.torch import load_checkpoint, save_checkpoint

__all__ = ["CheckpointIO"]

# A pointer file is a zip archive from torch.save, with this extra member that names the save.
_MEMBER = "archive/sparsekv.json"


def _load_this_file_with_CheckpointIO() -> NoReturn:
    """If this module is not imported, torch.load reports only the function's name."""
    raise FileError(
        "this file only points to a save, since sparsekv.lightning.CheckpointIO wrote it. Pass it"
        " as ckpt_path to a Trainer that has the plug-in, or build the model and call"
        ' model.load_state_dict(CheckpointIO(store).load_checkpoint(path)["state_dict"])'
    )


torch.serialization.add_safe_globals([_load_this_file_with_CheckpointIO])


class _Refusal:
    """Raises when it is unpickled. load_from_checkpoint skips the plug-in, and calls torch.load."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_this_file_with_CheckpointIO, ()


def _pointer_to(directory: str | None, name: str) -> bytes:
    buffer = io.BytesIO()
    torch.save(_Refusal(), buffer)
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.writestr(_MEMBER, json.dumps({"directory": directory, "name": name}))
    return buffer.getvalue()


def _save_named_in(file: Path) -> str | None:
    """Returns the directory of the save, or None if the file is absent or is no pointer."""
    if not zipfile.is_zipfile(file):
        return None
    try:
        with zipfile.ZipFile(file) as archive:
            if _MEMBER not in archive.namelist():
                return None
            pointer = json.loads(archive.read(_MEMBER))
        save: str = posixpath.join(pointer["directory"] or file.resolve().parent, pointer["name"])
    except (zipfile.BadZipFile, ValueError, KeyError, TypeError) as error:
        raise FileError(f"{file} is damaged: {error}") from error
    return save


def _save_owned_by(file: Path) -> str | None:
    """As _save_named_in, but a link or a renamed copy leaves the save to the original file."""
    save = None if file.is_symlink() else _save_named_in(file)
    return save if save and posixpath.basename(save).rpartition(".")[0] == file.name else None


def _replace_durably(file: Path, data: bytes) -> None:
    temporary = file.with_name(f".{file.name}.tmp")
    with temporary.open("wb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())
    temporary.replace(file)
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


class CheckpointIO(TorchCheckpointIO):
    """Writes each checkpoint with save_checkpoint, and deletes its rows when Lightning drops it.

    The file at Lightning's path only points to the save, so a copy of it is no backup. A load
    replaces every variable of the save. Ordinary checkpoint files load too.

    Args:
        store: The store, or the Communicator, that has the model's tables.
        directory: Where the saves go; on a client, a path on the servers. By default each save is
            beside its file, so with servers that folder must be shared, and below --save-root.
    """

    def __init__(self, store: Store, directory: PathLike | None = None) -> None:
        super().__init__()
        self._store = store
        self._directory = None if directory is None else os.fsdecode(as_save_path(directory))

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        """Writes a new save, points the file to it, and deletes the save that the file had.

        A crash at any point leaves the file with a whole save, and at worst one save too many.
        """
        if storage_options is not None or "://" in str(path):
            raise ArgumentError(
                f"CheckpointIO writes local files, and takes no URL or storage_options: {path}"
            )
        file = Path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        old, name = _save_owned_by(file), f"{file.name}.rows-{secrets.token_hex(6)}"
        new = posixpath.join(self._directory or file.parent.resolve(), name)
        save_checkpoint(self._store, new, checkpoint)
        _replace_durably(file, _pointer_to(self._directory, name))
        self._delete(old)

    def load_checkpoint(
        self, path: str | Path, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Loads the variables, and returns the checkpoint. weights_only=False lets it run code."""
        if (save := _save_named_in(Path(path))) is None:
            return super().load_checkpoint(path, map_location, weights_only)
        try:
            checkpoint: dict[str, Any] = load_checkpoint(
                self._store, save, map_location=map_location, allow_pickle=weights_only is False
            )
        except FileError as error:
            if isinstance(error.__cause__, pickle.UnpicklingError):
                error.add_note("In Lightning, allow_pickle=True is spelled weights_only=False.")
            raise
        return checkpoint

    def remove_checkpoint(self, path: str | Path) -> None:
        """Deletes the file, and then its save."""
        save = _save_owned_by(Path(path))
        super().remove_checkpoint(path)
        self._delete(save)

    def _delete(self, save: str | None) -> None:
        if save is None:
            return
        try:
            self._store.delete_save(save)
        except Error as error:
            # Nothing points to the save any more, so this is no reason to stop the training.
            warnings.warn(f"the unused save {save} was not deleted: {error}", stacklevel=1)
