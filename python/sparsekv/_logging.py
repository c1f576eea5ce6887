"""Passes the library's log messages on to `logging`, from a thread of its own."""

import atexit
import contextlib
import logging
import os
import threading

from sparsekv import _native

logger = logging.getLogger("sparsekv")

_LEVELS = {
    _native.LogLevel.info: logging.INFO,
    _native.LogLevel.warning: logging.WARNING,
    _native.LogLevel.error: logging.ERROR,
}

# Keeps messages in order. It is reentrant, since a logging handler may open or close a store.
_lock = threading.RLock()
_started = False  # Guarded by _lock.
_stopped = False


def start() -> None:
    """Starts the forwarding thread, once. Call it before opening anything that may log."""
    global _started
    # Python may refuse new threads as it exits. Messages then go to standard error.
    with _lock, contextlib.suppress(RuntimeError):
        if not _started and not _stopped:
            threading.Thread(target=_drain_for_ever, name="sparsekv-log", daemon=True).start()
            _native.queue_log(True)
            _started = True


def drain() -> None:
    """Hands every queued message to `logging`."""
    if _stopped:
        return  # An exiting interpreter may have frozen the forwarding thread with the lock held.
    with _lock:
        messages, dropped = _native.take_log()
        for level, message in messages:
            logger.log(_LEVELS[level], message.decode(errors="backslashreplace"))
        if dropped:
            logger.warning("%d messages were dropped, since logging did not keep up", dropped)


def _drain_for_ever() -> None:
    while True:
        _native.wait_for_log()
        drain()


@atexit.register
def _stop() -> None:
    """Empties the queue and turns it off, so that the thread is idle while Python shuts down.

    It runs after the stores have closed: atexit runs the latest handler first, and the modules that
    close stores import this one.
    """
    global _stopped
    with _lock:
        _native.queue_log(False)
        drain()
        _stopped = True


def _forget_parents_thread() -> None:
    global _lock, _started
    _lock, _started = threading.RLock(), False


os.register_at_fork(after_in_child=_forget_parents_thread)
