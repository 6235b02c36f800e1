"""Helpers for tests of the commands: running them, and reading and writing safetensors files.

A test script derives its cases from CommandTest, and ends in `commands.main()`.
"""

from __future__ import annotations

import json
import os
import struct
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

SOURCE_DIR = Path(os.environ.get("SOURCE_DIR", Path(__file__).resolve().parents[2]))
BUILD_DIR = Path(os.environ.get("BUILD_DIR", SOURCE_DIR / "build"))
TIMEOUT = os.environ.get("TEST_TIMEOUT", "300")

# BF16 and the 8-bit floats pass as their bits, since struct has no code for them.
STRUCT_CODES = {"F64": "d", "F32": "f", "F16": "e", "BF16": "H", "BOOL": "?"}
STRUCT_CODES |= {"F8_E4M3": "B", "F8_E5M2": "B", "F8_E8M0": "B"}
STRUCT_CODES |= {"I64": "q", "I32": "i", "I16": "h", "I8": "b"}
STRUCT_CODES |= {"U64": "Q", "U32": "I", "U16": "H", "U8": "B"}


@dataclass
class Tensor:
    dtype: str
    shape: list[int]
    values: Sequence[float]


def write_tensors(
    path: str | Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
) -> None:
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    data = bytearray()
    for name, tensor in tensors.items():
        start = len(data)
        data += struct.pack(f"<{len(tensor.values)}{STRUCT_CODES[tensor.dtype]}", *tensor.values)
        header[name] = {
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "data_offsets": [start, len(data)],
        }
    text = json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)


def read_tensors(path: str | Path) -> dict[str, Tensor]:
    content = Path(path).read_bytes()
    data_start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:data_start])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = (data_start + offset for offset in entry["data_offsets"])
        values = struct.iter_unpack("<" + STRUCT_CODES[entry["dtype"]], content[start:end])
        tensors[name] = Tensor(entry["dtype"], entry["shape"], [value for (value,) in values])
    return tensors


def read_metadata(path: str | Path) -> dict[str, str]:
    content = Path(path).read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return dict(header.get("__metadata__", {}))


def run(
    *command: object, status: int = 0, stdin: str = "", env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Runs a command, with `env` added to the environment, and fails on any other exit status."""
    words = [str(word) for word in command]
    # Unlike subprocess's own time-out, this lets mpirun end its ranks.
    result = subprocess.run(
        ["timeout", "--verbose", "--kill-after=10", TIMEOUT, *words],
        input=stdin,
        env={**os.environ, **(env or {})},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if result.returncode != status:
        raise AssertionError(
            f"{' '.join(words)}: exit status {result.returncode}, want {status}\n"
            f"{result.stdout}{result.stderr}"
        )
    return result


def mpirun(
    ranks: int, *command: object, status: int = 0, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    return run("mpirun", "-n", ranks, *command, status=status, env=env)


class CommandTest(unittest.TestCase):
    """Runs each case in a temporary working directory of its own."""

    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory(prefix="shardplan-")
        self.addCleanup(folder.cleanup)
        self.addCleanup(os.chdir, Path.cwd())
        os.chdir(folder.name)


def skip(reason: str) -> NoReturn:
    """Ends the whole script as skipped."""
    print(f"skipped: {reason}")
    sys.exit(77)


def main() -> None:
    unittest.main(verbosity=2)
