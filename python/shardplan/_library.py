"""The C API, as cffi read it from the headers when the package was built."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ._native.declarations import ffi as ffi

NATIVE = Path(__file__).resolve().parent / "_native"
planner = ffi.dlopen(str(NATIVE / "lib/libshardplan.so.0"))


@functools.cache
def runtime() -> Any:
    """Loaded on first use: after PyTorch, both share its OpenMP threads."""
    return ffi.dlopen(str(NATIVE / "lib/libshardplan-runtime.so.0"))


class Error(RuntimeError):
    """Any failure of shardplan's. Where ranks work together, all raise it, with one message."""

    __module__ = "shardplan"


def text(characters: Any) -> str:
    return str(ffi.string(characters), "utf-8", "replace")


def path_bytes(path: str | os.PathLike[str]) -> bytes:
    if not isinstance(path, (str, os.PathLike)) or b"\0" in os.fsencode(path):
        raise Error(f"the path is {path!r}; allowed: a str or a pathlib.Path, without U+0000")
    return os.fsencode(path)


def new(struct: str, **fields: object) -> Any:
    """A `shardplan_<struct>` with its size set."""
    name = f"shardplan_{struct}"
    return ffi.new(f"{name} *", {"size": ffi.sizeof(name), **fields})


def take_faults(error: Any) -> str:
    message = text(planner.shardplan_error_message(error[0]))
    planner.shardplan_error_destroy(error[0])
    return message


def call(function: Callable[..., int], *arguments: object) -> None:
    """Calls a function whose last argument is the error."""
    error = ffi.new("shardplan_error **")
    if function(*arguments, error):
        raise Error(take_faults(error))


def create(kind: str, function: Callable[..., int], *arguments: object) -> Any:
    """One of the planner's objects, which lives as long as the result."""
    out = ffi.new(f"shardplan_{kind} **")
    call(function, *arguments, out)
    return ffi.gc(out[0], getattr(planner, f"shardplan_{kind}_destroy"))


def create_text(function: Callable[..., int], *arguments: object) -> str:
    out = ffi.new("char **")
    call(function, *arguments, out)
    result = text(out[0])
    planner.shardplan_text_destroy(out[0])
    return result
