"""Hands the process over to one of the commands that the package carries."""

import os
import signal
import sys
from typing import NoReturn

from ._library import NATIVE


def _become(name: str) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, which would be inherited
        signal.signal(number, signal.SIG_DFL)
    os.execv(NATIVE / "bin" / name, [name, *sys.argv[1:]])


def shardplan() -> NoReturn:
    _become("shardplan")


def bench() -> NoReturn:
    _become("shardplan-bench")


def run() -> NoReturn:
    _become("shardplan-run")
