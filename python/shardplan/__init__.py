"""Plans and serves embedding tables. `shardplan.torch` shards them under a PyTorch model."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ._library import Error, planner, text
from ._model import Model
from ._plan import Plan
from ._profiler import Profiler

if TYPE_CHECKING:
    from . import torch as torch

__all__ = ["Error", "Model", "Plan", "Profiler"]
__version__ = text(planner.shardplan_version())


def __getattr__(name: str) -> Any:
    if name == "torch":  # on first use, since plans need no PyTorch
        return importlib.import_module(".torch", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
