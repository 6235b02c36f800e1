"""Plans, from files and from dicts."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Union

from ._library import Error, create, create_text, new, path_bytes, planner

PlanSource = Union["Plan", str, "os.PathLike[str]", Mapping[str, Any]]
_FORMATS = {
    "text": planner.SHARDPLAN_FORMAT_TEXT,
    "json": planner.SHARDPLAN_FORMAT_JSON,
    "svg": planner.SHARDPLAN_FORMAT_SVG,
}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers
        return value.tolist()
    raise TypeError(f"it holds {value!r}")


def _to_json(plan: Mapping[str, Any]) -> bytes:
    try:
        return json.dumps(plan, default=_plain, allow_nan=False).encode()
    except (TypeError, ValueError) as fault:
        raise Error(f"the plan is not JSON: {fault}") from None


def _builder(source: PlanSource) -> Any:
    if isinstance(source, Plan):
        return create("builder", planner.shardplan_builder_from_plan, source._handle)
    if isinstance(source, Mapping):
        data = _to_json(source)
        return create("builder", planner.shardplan_builder_from_json, data, len(data), b"the plan")
    if isinstance(source, (str, os.PathLike)):
        return create("builder", planner.shardplan_builder_from_file, path_bytes(source))
    raise Error(f"the plan is a {type(source).__name__}; allowed: a shardplan.Plan, a path, a dict")


def read_draft(source: PlanSource) -> dict[str, Any]:
    """The keys of a plan that may be partial, as a dict of its own."""
    if isinstance(source, Plan):
        return source.to_dict()
    if isinstance(source, Mapping):
        return dict(json.loads(_to_json(source)))
    if source == "-":  # which the library takes for standard input
        source = "./-"
    _builder(source)  # words the faults of syntax
    path = Path(source)
    draft: dict[str, Any] = json.loads(path.read_bytes())
    topology = draft.get("topology")
    hardware = topology.get("hardware") if isinstance(topology, dict) else None
    if isinstance(hardware, str) and (path.parent / hardware).is_file():
        draft["topology"]["hardware"] = str(path.parent / hardware)
    return draft


class Plan:
    """A valid plan, with every table placed. It never changes.

    `source` is the path of a plan file, or its keys as a dict. The planner places the tables that
    have no directive. `world_size` overrides the source's. `unpin` drops every directive, so that a
    resolved plan suits another size. With `previous`, the planner moves few bytes from that plan.
    Raises `Error`, with every fault at once.
    """

    __module__ = "shardplan"

    def __init__(
        self,
        source: PlanSource,
        *,
        world_size: int | None = None,
        unpin: bool = False,
        previous: PlanSource | None = None,
    ) -> None:
        builder = _builder(source)  # it remembers the faults of these calls
        if world_size is not None:
            if not (isinstance(world_size, int) and 0 < world_size < 2**31):
                raise Error(f"world_size is {world_size!r}; allowed: a whole number, 1 or more")
            planner.shardplan_builder_set_topology(builder, new("topology", world_size=world_size))
        if unpin:
            planner.shardplan_builder_unpin(builder)
        if previous is not None:
            previous = Plan(previous)
            planner.shardplan_builder_set_previous(builder, previous._handle)
        self._handle: Any = create("plan", planner.shardplan_construct_plan, builder)

    def to_dict(self, *, shards: bool = False) -> dict[str, Any]:
        """The plan as `shardplan resolve` prints it; with `shards`, also each table's pieces."""
        return dict(json.loads(create_text(planner.shardplan_plan_to_json, self._handle, shards)))

    def explain(self, format: Literal["text", "json", "svg"] = "text") -> str:
        """Memory, traffic and predicted time, as `shardplan explain` prints them."""
        if format not in _FORMATS:
            raise Error(f"the format is {format!r}; allowed: {', '.join(_FORMATS)}")
        report = create("report", planner.shardplan_report_create, self._handle)
        return create_text(planner.shardplan_report_render, report, _FORMATS[format])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash(json.dumps(self.to_dict(), sort_keys=True))

    def __reduce__(self) -> tuple[type[Plan], tuple[dict[str, Any]]]:
        return Plan, (self.to_dict(),)

    def __repr__(self) -> str:
        return f"shardplan.Plan({self.to_dict()})"
