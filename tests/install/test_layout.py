#!/usr/bin/env python3
"""The public structs keep the layout in structs.layout, on which compiled programs depend.

A line of that file is a struct, an offset and a field; "end" gives the size. Never change or remove
one. New fields go below a struct's last "end", with a new "end" after them. They must not lie in
the old padding, where an older program may have left anything.
"""

import re
import sys
import unittest
from collections import defaultdict
from pathlib import Path

import commands

Layouts = dict[str, list[tuple[int, str]]]
INCLUDE = commands.SOURCE_DIR / "include"


def recorded() -> Layouts:
    layouts: Layouts = defaultdict(list)
    for line in Path(__file__).with_name("structs.layout").read_text().splitlines():
        name, offset, field = line.split(maxsplit=2)
        layouts[name].append((int(offset), field))
    return layouts


def compiled() -> Layouts:
    headers = [path for path in sorted(INCLUDE.glob("*/*.h")) if path.name != "mpi.h"]
    names = [name for path in headers for name in re.findall(r"^} (\w+);", path.read_text(), re.M)]
    lines = [f'#include "{path}"' for path in headers]
    lines += [f"char size_of_{name}[sizeof({name})];" for name in names]
    Path("all.c").write_text("\n".join(lines))
    flags = ["-fsyntax-only", "-Xclang", "-fdump-record-layouts"]
    dump = commands.run("clang", f"-I{INCLUDE}", *flags, "all.c").stdout
    return {
        name: [(int(offset), field) for offset, field in re.findall(r"(\d+) \|   (\S.*)", fields)]
        + [(int(size), "end")]
        for name, fields, size in re.findall(r"\| (shardplan_\w+)\n(.*?)sizeof=(\d+)", dump, re.S)
    }


@unittest.skipIf(sys.maxsize < 2**32, "the record is of 64-bit machines")
class Layout(commands.CommandTest):
    maxDiff = None

    def test_the_headers_match_the_record(self) -> None:
        today = {
            name: [line for line in lines if line[1] != "end"] + lines[-1:]
            for name, lines in recorded().items()
        }
        self.assertEqual(compiled(), today)

    def test_no_field_lies_in_earlier_padding(self) -> None:
        for name, lines in recorded().items():
            offsets = [offset for offset, _ in lines]
            self.assertEqual(offsets, sorted(offsets), name)


if __name__ == "__main__":
    commands.main()
