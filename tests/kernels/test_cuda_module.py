#!/usr/bin/env python3
"""What can be shown of the real CUDA module without a GPU, and what a user without one is told."""

import json
import re
import unittest
from pathlib import Path

import commands
from commands import BUILD_DIR, SOURCE_DIR, Tensor

MODULE = BUILD_DIR / ".libs/shardplan-cuda.so"
PLAN = {
    "version": 1,
    "topology": {"world_size": 1, "device": "cuda"},
    "tables": [{"name": "t", "num_embeddings": 4, "embedding_dim": 2}],
}
needs_module = unittest.skipUnless(MODULE.exists(), "this build has no CUDA module")


class WithoutGpu(commands.CommandTest):
    def message(self, env: dict[str, str]) -> str:
        Path("plan.json").write_text(json.dumps(PLAN))
        commands.write_tensors("batch", {"t.ids": Tensor("I64", [1, 1], [0])})
        result = commands.run("shardplan-run", "plan.json", "--input", "batch", status=1, env=env)
        self.assertIn("--device cpu", result.stderr)
        return result.stderr

    def test_the_cause_is_named(self) -> None:
        self.assertRegex(
            self.message({"CUDA_VISIBLE_DEVICES": ""}),
            "NVIDIA driver|no GPU is visible" if MODULE.exists() else "built without CUDA",
        )

    def test_a_module_that_does_not_load_is_named(self) -> None:
        self.assertIn("./absent.so", self.message({"SHARDPLAN_CUDA_MODULE": "./absent.so"}))


@needs_module
class RealModule(commands.CommandTest):
    def test_it_exports_one_symbol(self) -> None:
        symbols = commands.run("nm", "--dynamic", "--defined-only", MODULE).stdout
        self.assertEqual(symbols.split()[2::3], ["shardplan_cuda_module_v1"])

    def test_it_loads_without_mpi_nccl_or_the_driver(self) -> None:
        needed = commands.run("readelf", "--dynamic", MODULE).stdout
        self.assertNotRegex(needed, "libmpi|libcuda|libcublas|libnccl")

    def test_pooling_has_eight_loads_of_16_bytes_in_flight(self) -> None:
        nvcc = re.findall("^NVCC = (.*)", (BUILD_DIR / "Makefile").read_text(), re.MULTILINE)[0]
        folders = [f"-I{SOURCE_DIR}", f"-I{SOURCE_DIR}/include"]
        source = SOURCE_DIR / "kernels/cuda/pool.cu"
        commands.run(*nvcc.split(), "-std=c++17", *folders, "--ptx", source)
        kernels = Path("pool.ptx").read_text().split(".entry ")[1:]
        (sums,) = [k for k in kernels if "pool_kernelILb0ELb0" in k.partition("(")[0]]
        traffic = " ".join(re.findall(r"\b(?:ld\.global|st\.global|fma)\S*", sums))
        self.assertRegex(traffic, r"(ld\.global\.nc\.v4\S* ){8}")
        self.assertRegex(traffic, r"st\.global\S*\.v4\.")


if __name__ == "__main__":
    commands.main()
