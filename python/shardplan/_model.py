"""Lookups from a saved file."""

from __future__ import annotations

import difflib
import functools
import itertools
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ._library import Error, call, ffi, new, path_bytes, planner, runtime, text
from ._plan import Plan, PlanSource, read_draft

Array = Any  # of NumPy's; its annotations differ between versions
_INPUT, _MATRIX = (ffi.typeof(f"shardplan_{name}") for name in ("input", "matrix"))
_BAGS = "ids, (ids, offsets) or (ids, offsets, weights)"


class _Feature(NamedTuple):
    name: str
    number: int
    width: int
    is_pooled: bool


class _Bags(NamedTuple):
    """Those of all the features of a request, end to end."""

    ids: Array
    offsets: Array
    weights: Sequence[Array | None] | None
    id_counts: tuple[int, ...]
    offset_counts: tuple[int, ...]


class _Layout(NamedTuple):
    """What a request's names and sizes settle, so that a run of like requests does so once."""

    names: list[str]
    sources: list[int]  # of each output, among the request's features
    features: Any
    structs: Array  # inputs and then outputs, as words; pointers count from their arrays' starts
    is_pointer: Array  # [3, words]: to ids, to offsets, to outputs
    floats: int
    shapes: list[tuple[int, int, int]]  # each output's first float, rows and width
    is_uniform: bool


def _word(struct: Any, field: str) -> int:
    return int(ffi.offsetof(struct, field)) // 8


def _address(array: Array) -> int:
    return int(ffi.cast("uintptr_t", ffi.from_buffer(array)))


def _whole_numbers(name: str, what: str, given: object) -> Array:
    try:
        array = np.asarray(given)
        # NumPy takes Python's numbers on both sides of 2^63 for floats.
        if array.dtype.kind in "fO" and isinstance(given, list) and array.ndim == 1:
            if all(isinstance(one, int) and -(2**63) <= one < 2**64 for one in given):
                array = np.array([one % 2**64 for one in given], np.uint64)
    except (TypeError, ValueError, RuntimeError) as fault:
        raise Error(f'feature "{name}": its {what} are no array: {fault}') from None
    if array.dtype.kind not in "iu" and array.size > 0:
        raise Error(f'feature "{name}": its {what} are {array.dtype}; allowed: an integer type')
    return array.astype(np.int64, copy=False)


def _read_feature(name: str, given: object) -> tuple[Array, Array, Array | None]:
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
    if offsets.ndim != 1 or offsets.size == 0:
        raise Error(
            f'feature "{name}": its offsets have the shape {list(offsets.shape)}; '
            "allowed: [bags + 1]"
        )
    if offsets[0] != 0 or offsets[-1] != ids.size:
        raise Error(
            f'feature "{name}": its offsets go from {offsets[0]} to {offsets[-1]}; allowed: from 0 '
            f"to the number of ids, {ids.size}, as with PyTorch's include_last_offset"
        )
    if weights is not None:
        weights = np.asarray(weights)
        if weights.shape != ids.shape or weights.dtype.kind not in "fiu":
            raise Error(
                f'feature "{name}": its weights are {weights.dtype} of the shape '
                f"{list(weights.shape)}; allowed: floats, shaped as the ids, {list(ids.shape)}"
            )
        weights = np.ascontiguousarray(weights, np.float32)
    return ids.ravel(), offsets, weights


def _join(ids: Sequence[Array], offsets: Sequence[Array], weights: Any = None) -> _Bags:
    joined = (np.concatenate(arrays, dtype=np.int64) for arrays in (ids, offsets))
    return _Bags(
        next(joined), next(joined), weights, tuple(map(len, ids)), tuple(map(len, offsets))
    )


@functools.lru_cache(maxsize=256)
def _ends(id_counts: tuple[int, ...], offset_counts: tuple[int, ...]) -> tuple[Array, bytes]:
    """Where each feature's first and last offset lie, and what they must be."""
    starts = np.array([0, *itertools.accumulate(offset_counts)])
    places = np.concatenate([starts[:-1], starts[1:] - 1])
    return places, np.array([0] * len(id_counts) + [*id_counts], np.int64).tobytes()


def _read_plain(values: Sequence[Any]) -> _Bags | None:
    """The common request, with no work in Python for each feature; None for any other."""
    try:
        if set(map(type, values)) != {tuple} or set(map(len, values)) != {2}:
            return None
        ids, offsets = zip(*values)
        if not {array.dtype.kind for array in ids + offsets} <= {"i", "u"}:
            return None
        bags = _join(ids, offsets)
        places, expected = _ends(bags.id_counts, bags.offset_counts)
        is_flat = bags.ids.ndim == bags.offsets.ndim == 1 and 0 not in bags.offset_counts
        return bags if is_flat and bags.offsets[places].tobytes() == expected else None
    except (AttributeError, TypeError, ValueError):
        return None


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
        bags = _read_plain(list(features.values())) or _join(
            *zip(*itertools.starmap(_read_feature, features.items()))
        )
        layout = self._layout(tuple(features), bags.id_counts, bags.offset_counts)
        floats, count = np.empty(layout.floats, np.float32), len(layout.names)
        starts = (_address(bags.ids), _address(bags.offsets), _address(floats))
        structs = layout.structs + np.dot(starts, layout.is_pointer)
        inputs = ffi.from_buffer("shardplan_input[]", structs)
        for number, source in enumerate(layout.sources if bags.weights else ()):
            if bags.weights and (weights := bags.weights[source]) is not None:
                inputs[number].weights = ffi.from_buffer("float[]", weights)
        outputs = ffi.cast("shardplan_matrix *", inputs + count)
        call(
            self._library.shardplan_model_lookup,
            self._handle,
            layout.features,
            [(_SIZES[0], 0, inputs, count, _SIZES[1])],
            [(_SIZES[2], outputs, count, _SIZES[3])],
        )
        if layout.is_uniform:
            return dict(zip(layout.names, floats.reshape(count, *layout.shapes[0][1:])))
        return {
            name: floats[first : first + rows * width].reshape(rows, width)
            for name, (first, rows, width) in zip(layout.names, layout.shapes)
        }

    def apply(self, path: str | os.PathLike[str]) -> None:
        """Takes the next file of changes, and holds its rows in memory.

        Lookups go on meanwhile, and each sees all of the file or none. One that is damaged, or does
        not follow the last, raises `Error` and changes nothing.
        """
        call(self._library.shardplan_model_apply, self._handle, path_bytes(path))

    def __reduce__(self) -> NoReturn:
        raise Error("a Model cannot be pickled; open the file in each process, which shares it")


_SIZES = [ffi.sizeof(f"shardplan_{name}") for name in ("inputs", "input", "matrices", "matrix")]


def _lay_out(
    readers: Mapping[str, list[_Feature]],
    names: tuple[str, ...],
    id_counts: tuple[int, ...],
    offset_counts: tuple[int, ...],
) -> _Layout:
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
    ids, offsets = np.array(id_counts), np.array(offset_counts)
    rows = [id_counts[s] if not f.is_pooled else offset_counts[s] - 1 for s, f in wanted]
    widths = [feature.width for _, feature in wanted]
    firsts = [0, *itertools.accumulate(map(operator.mul, rows, widths))]
    inputs, outputs = (np.zeros((4, len(wanted), size // 8), np.int64) for size in _SIZES[1::2])
    inputs[3, :, _word(_INPUT, "id_count")] = ids[sources]
    inputs[3, :, _word(_INPUT, "bags")] = offsets[sources] - 1
    for array, (words, word, starts) in enumerate(
        [
            (inputs, _word(_INPUT, "ids"), 8 * (ids.cumsum() - ids)[sources]),
            (inputs, _word(_INPUT, "offsets"), 8 * (offsets.cumsum() - offsets)[sources]),
            (outputs, _word(_MATRIX, "data"), 4 * np.array(firsts[:-1])),
        ]
    ):
        words[array, :, word], words[3, :, word] = 1, starts
    words = np.concatenate([inputs.reshape(4, -1), outputs.reshape(4, -1)], axis=1)
    return _Layout(
        [feature.name for _, feature in wanted],
        sources,
        ffi.new("size_t[]", [feature.number for _, feature in wanted]),
        words[3],
        words[:3],
        firsts[-1],
        list(zip(firsts, rows, widths)),
        len(set(zip(rows, widths))) == 1,
    )
