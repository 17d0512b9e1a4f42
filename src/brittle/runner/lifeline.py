"""Ends a local worker with its driver. It imports little, so that it acts before torch loads."""

import os
import signal
from multiprocessing.connection import Connection, wait
from threading import Thread


def end_with_driver(pipe: Connection) -> None:
    """Exit when the pipe's other end closes, which it does however the driver ends."""

    def watch() -> None:
        wait([pipe])
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the driver to handle
    Thread(target=watch, daemon=True).start()
