"""Lookups from a saved file."""

from __future__ import annotations

import difflib
import functools
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ._library import Error, call, ffi, new, path_bytes, planner, runtime, text
from ._plan import Plan, PlanSource, read_draft

Array = Any  # of NumPy's; its annotations differ between versions
_REQUEST_BYTES = ffi.sizeof("shardplan_packed_request")
_NUMBERS, _FLOATS = ffi.typeof("int64_t[]"), ffi.typeof("float[]")
_FORM_OF, _FLAT_INT64 = operator.attrgetter("dtype", "ndim"), {(np.dtype(np.int64), 1)}
_BAGS = "ids, (ids, offsets) or (ids, offsets, weights)"


class _Feature(NamedTuple):
    name: str
    number: int
    width: int
    is_pooled: bool


class _Outputs(NamedTuple):
    floats: int
    shape: tuple[int, ...] | None  # of all, where they are alike
    parts: list[tuple[slice, tuple[int, int]]]


class _Layout(NamedTuple):
    """What the names in a request settle. Its lists have an entry for each output."""

    names: list[str]
    features: Any
    sources: list[int] | None  # among the request's features; None where those are just these
    pick: Callable[[list[int]], Any]  # of the sizes of ids and offsets, those that give the rows
    outputs: Callable[[Any], _Outputs]  # from those


def _lay_out(readers: Mapping[str, list[_Feature]], names: tuple[str, ...]) -> _Layout:
    if unknown := [name for name in names if name not in readers]:
        nearest = difflib.get_close_matches(str(unknown[0]), readers, n=8, cutoff=0)
        raise Error(f"the model has no feature {unknown[0]!r}; it has {', '.join(nearest)}")
    # A feature under its full name replaces the same under its plain one.
    wanted = [
        (source, feature)
        for source, name in enumerate(names)
        for feature in readers[name]
        if feature.name == name or feature.name not in names
    ]
    sources = [source for source, _ in wanted]

    @functools.lru_cache(maxsize=16)
    def outputs(sizes: Sequence[int]) -> _Outputs:
        shapes = [(max(size - f.is_pooled, 0), f.width) for size, (_, f) in zip(sizes, wanted)]
        ends = [0, *itertools.accumulate(rows * width for rows, width in shapes)]
        shape = (len(shapes), *shapes[0]) if len(set(shapes)) == 1 and ends[-1] else None
        return _Outputs(ends[-1], shape, list(zip(map(slice, ends, ends[1:]), shapes)))

    return _Layout(
        [feature.name for _, feature in wanted],
        ffi.new("size_t[]", [feature.number for _, feature in wanted]),
        None if sources == list(range(len(names))) else sources,
        # With one more, since of one index it would give no tuple.
        operator.itemgetter(*(2 * at + f.is_pooled for at, (_, f) in enumerate(wanted)), 1),
        outputs,
    )


def _array(name: str, what: str, given: object) -> Array:
    try:
        return np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as fault:
        raise Error(f'feature "{name}": its {what} are no array: {fault}') from None


def _whole_numbers(name: str, what: str, given: Any) -> Array:
    array = _array(name, what, given)
    # NumPy takes Python's numbers on both sides of 2^63 for floats.
    is_mixed = array.dtype.kind in "fO" and array.ndim == 1 and isinstance(given, list)
    if is_mixed and all(isinstance(one, int) and -(2**63) <= one < 2**64 for one in given):
        array = np.array([one % 2**64 for one in given], np.uint64)
    if array.dtype.kind not in "iu" and array.size > 0:
        raise Error(f'feature "{name}": its {what} are {array.dtype}; allowed: an integer type')
    return array.astype(np.int64, copy=False)


def _read_feature(name: str, given: object) -> tuple[Array, Array, Array | None]:
    if isinstance(given, list) and len(given) in (2, 3) and getattr(given[0], "shape", False):
        raise Error(
            f'feature "{name}" has a list of arrays; give a tuple for (ids, offsets), or one array '
            "for [bags, length] ids"
        )
    parts = given if isinstance(given, tuple) else (given,)
    if not 1 <= len(parts) <= 3:
        raise Error(f'feature "{name}" has a tuple of {len(parts)}; allowed: {_BAGS}')
    ids, offsets, weights = (*parts, None, None)[:3]
    ids = _whole_numbers(name, "ids", ids)
    if ids.ndim != 1 and (ids.ndim != 2 or offsets is not None):
        raise Error(
            f'feature "{name}": its ids have the shape {list(ids.shape)}; allowed: [ids], or '
            "[bags, length] without offsets"
        )
    if offsets is None:
        offsets = np.arange(len(ids) + 1) * (ids.shape[1] if ids.ndim == 2 else 1)
    offsets = _whole_numbers(name, "offsets", offsets)
    if offsets.ndim != 1:
        raise Error(
            f'feature "{name}": its offsets have the shape {list(offsets.shape)}; '
            "allowed: [bags + 1]"
        )
    if weights is not None:
        weights = _array(name, "weights", weights)
        if weights.shape != ids.shape or weights.dtype.kind not in "fiu":
            raise Error(
                f'feature "{name}": its weights are {weights.dtype} of the shape '
                f"{list(weights.shape)}; allowed: floats, shaped as the ids, {list(ids.shape)}"
            )
        weights = np.ascontiguousarray(weights, np.float32)
    return ids.ravel(), offsets, weights


@functools.lru_cache(maxsize=16)
def _one_id_each(bags: int) -> Array:
    return np.arange(bags + 1)


def _pack_plain(values: Iterable[Any]) -> tuple[Any, list[int]] | None:
    """The common request, flat integer arrays without weights, in few steps; else None."""
    arrays: list[Array] = []
    try:
        for given in values:
            is_pair = type(given) is tuple and len(given) == 2
            arrays += given if is_pair else (given, _one_id_each(len(given)))
        forms, sizes = set(map(_FORM_OF, arrays)), list(map(len, arrays))
        if forms == _FLAT_INT64:
            numbers = b"".join(arrays)
        elif all(dtype.kind in "iu" and axes == 1 for dtype, axes in forms):
            numbers = np.concatenate(arrays, dtype=np.int64).tobytes()
        else:
            return None
    except (AttributeError, TypeError, ValueError):
        return None
    return numbers, sizes


class Model:
    """The tables of a saved file, for lookups on the CPU. It needs no launcher, and no PyTorch.

    The file is mapped, so opening is quick, and processes share its memory. `plan` is needed only
    for a file that does not describe its tables. `verify` reads them all, to test their checksums.
    Any number of threads may call `lookup()` and `apply()` at once.
    """

    __module__ = "shardplan"
    features: dict[str, int]
    """The width of each feature's output."""

    def __init__(
        self, path: str | os.PathLike[str], plan: PlanSource | None = None, *, verify: bool = False
    ) -> None:
        options, out = new("model_options", verify=bool(verify)), ffi.new("shardplan_model **")
        if plan is not None:
            if not isinstance(plan, Plan):  # one that leaves its ranks to the launcher is fine
                topology = read_draft(plan).get("topology")
                has_size = isinstance(topology, dict) and topology.get("world_size")
                plan = Plan(plan, world_size=None if has_size else 1)
            options.plan = plan._handle
        self._library = runtime()
        call(self._library.shardplan_model_open, path_bytes(path), options, out)
        self._handle = ffi.gc(out[0], self._library.shardplan_model_close)
        self._readers = self._list_features()
        self.features = {f.name: f.width for readers in self._readers.values() for f in readers}
        self._layout = functools.lru_cache(maxsize=256)(functools.partial(_lay_out, self._readers))

    def _list_features(self) -> dict[str, list[_Feature]]:
        """By the name in a request. A plain name stands for each table that reads it."""
        plan = self._library.shardplan_model_plan(self._handle)
        feature, table = new("feature"), new("table")
        readers: dict[str, list[_Feature]] = {}
        for number in range(planner.shardplan_plan_feature_count(plan)):
            planner.shardplan_plan_feature(plan, number, feature)
            planner.shardplan_plan_table(plan, feature.table, table)
            is_pooled = table.pooling != planner.SHARDPLAN_POOL_NONE
            one = _Feature(text(feature.name), number, table.embedding_dim, is_pooled)
            for name in {one.name, text(feature.plain_name)}:
                readers.setdefault(name, []).append(one)
        return readers

    def lookup(self, features: Mapping[str, Any]) -> dict[str, Array]:
        """Gives each feature's float32 output: [bags, dim], or [ids, dim] for pooling `none`.

        A feature has `(ids, offsets)`, with bags + 1 offsets, and for a weighted sum also its
        `weights`. Ids alone are bags of one, or [bags, length]. The GIL is released meanwhile.
        """
        if not isinstance(features, (dict, Mapping)):
            raise Error(f"the request is a {type(features).__name__}; allowed: a dict of {_BAGS}")
        if not features:
            return {}
        layout, weights = self._layout(tuple(features)), ffi.NULL
        packed = _pack_plain(features.values()) if layout.sources is None else None
        if packed is None:
            read = list(itertools.starmap(_read_feature, features.items()))
            read = [read[source] for source in layout.sources or range(len(read))]
            arrays = [array for ids, offsets, _ in read for array in (ids, offsets)]
            packed = np.concatenate(arrays), list(map(len, arrays))
            given = [ffi.NULL if w is None else ffi.from_buffer(_FLOATS, w) for *_, w in read]
            weights = ffi.new("float *[]", given)
        outputs = layout.outputs(layout.pick(packed[1]))
        floats = np.empty(outputs.shape or outputs.floats + 1, np.float32)
        numbers, sizes = ffi.from_buffer(_NUMBERS, packed[0]), ffi.new(_NUMBERS, packed[1])
        arguments = (numbers, sizes, weights, ffi.from_buffer(_FLOATS, floats))
        request = (_REQUEST_BYTES, len(layout.names), layout.features, *arguments)
        call(self._library.shardplan_model_lookup_packed, self._handle, [request])
        if outputs.shape:
            return dict(zip(layout.names, floats))
        return {n: floats[at].reshape(shape) for n, (at, shape) in zip(layout.names, outputs.parts)}

    def apply(self, path: str | os.PathLike[str]) -> None:
        """Takes the next file of changes, and holds its rows in memory.

        Lookups go on meanwhile, and each sees all of the file or none. One that is damaged, or does
        not follow the last, raises `Error` and changes nothing.
        """
        call(self._library.shardplan_model_apply, self._handle, path_bytes(path))

    def __reduce__(self) -> NoReturn:
        raise Error("a Model cannot be pickled; open the file in each process, which shares it")
