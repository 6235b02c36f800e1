"""Where things lie in an unpacked kit."""

from __future__ import annotations

import functools
import json
import sys
from pathlib import Path
from typing import Any

Json = dict[str, Any]

SOURCE = Path(__file__).resolve().parents[2]
KIT = SOURCE.parent
SHARED = KIT / "shared"
REBUILT = KIT / "rebuilt"
MODULE_NAME = "shardplan-cuda.so"
EMULATOR_NAME = "emulated-cuda.so"


@functools.cache
def manifest() -> Json:
    """What the build knew when the kit was packed."""
    path = KIT / "manifest.json"
    if not path.exists():
        sys.exit(f"There is no {path}. This runs only in a kit, which benchmarks/gpu-kit packs.")
    facts: Json = json.loads(path.read_text(encoding="utf-8"))
    return facts
