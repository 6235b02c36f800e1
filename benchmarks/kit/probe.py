"""Asks the NVIDIA driver and NCCL directly, without shardplan, and prints the answer as JSON.

It is a process of its own, so that it can be timed out and leaves no context on the GPU.
"""

from __future__ import annotations

import ctypes
import json
import os
import sys
import time
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any, Callable

COMPUTE_MODE, CAPABILITY_MAJOR, CAPABILITY_MINOR = 20, 75, 76
NCCL_INT32, NCCL_SUM = 2, 0


def caller(library_name: str) -> Callable[..., None]:
    library = ctypes.CDLL(library_name)

    def call(name: str, *arguments: Any) -> None:
        if code := getattr(library, name)(*arguments):
            raise OSError(f"{name} gave error {code}")

    return call


def open_gpu() -> tuple[Callable[..., None], c_int]:
    cuda, device, context = caller("libcuda.so.1"), c_int(), c_void_p()
    cuda("cuInit", 0)
    cuda("cuDeviceGet", byref(device), 0)
    cuda("cuDevicePrimaryCtxRetain", byref(context), device)
    cuda("cuCtxSetCurrent", context)
    return cuda, device


def allocate(cuda: Callable[..., None], size: int) -> c_uint64:
    memory = c_uint64()
    cuda("cuMemAlloc_v2", byref(memory), c_size_t(size))
    cuda("cuMemsetD32_v2", memory, 1, c_size_t(size // 4))
    return memory


def describe_gpu() -> dict[str, Any]:
    try:
        cuda, device = open_gpu()
    except OSError as cause:
        return {"absent": str(cause)}

    def attribute(which: int) -> int:
        value = c_int()
        cuda("cuDeviceGetAttribute", byref(value), which, device)
        return value.value

    name, version, free, total = ctypes.create_string_buffer(256), c_int(), c_size_t(), c_size_t()
    cuda("cuDeviceGetName", name, len(name), device)
    cuda("cuDriverGetVersion", byref(version))
    cuda("cuMemGetInfo_v2", byref(free), byref(total))
    return {
        "name": name.value.decode(),
        "arch": 10 * attribute(CAPABILITY_MAJOR) + attribute(CAPABILITY_MINOR),
        "cuda_major": version.value // 1000,
        "free_bytes": free.value,
        "exclusive": attribute(COMPUTE_MODE) != 0,
    }


def best_bandwidth(copy: Callable[[], object], size: int, wait: Callable[[], object]) -> float:
    """Bytes read and written per second."""
    copies, best = 10, 0.0
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(copies):
            copy()
        wait()
        best = max(best, 2 * copies * size / (time.perf_counter() - start))
    return best


def copy_on_gpu() -> float:
    cuda, size = open_gpu()[0], 1 << 30
    source, target = allocate(cuda, size), allocate(cuda, size)
    return best_bandwidth(
        lambda: cuda("cuMemcpyDtoD_v2", target, source, c_size_t(size)),
        size,
        lambda: cuda("cuCtxSynchronize"),
    )


def copy_on_host() -> float:
    size = 1 << 24
    source, target = (ctypes.create_string_buffer(size) for _ in range(2))
    return best_bandwidth(lambda: ctypes.memmove(target, source, size), size, lambda: None)


def touch_gpu() -> bool:
    cuda = open_gpu()[0]
    allocate(cuda, 4)
    cuda("cuCtxSynchronize")
    return True


class NcclId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def sum_through_nccl() -> int:
    """Under mpirun, with a working directory that the ranks share."""
    rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ["RANK", "SIZE"])
    cuda, nccl = open_gpu()[0], caller("libnccl.so.2")
    unique, meeting = NcclId(), Path("nccl-id")
    if rank == 0:
        nccl("ncclGetUniqueId", byref(unique))
        draft = meeting.with_suffix(".draft")
        draft.write_bytes(bytes(unique))
        draft.rename(meeting)
    while not meeting.exists():
        time.sleep(0.01)
    comm, ones, total = c_void_p(), allocate(cuda, 4), c_int()
    nccl(
        "ncclCommInitRank", byref(comm), ranks, NcclId.from_buffer_copy(meeting.read_bytes()), rank
    )
    nccl("ncclAllReduce", ones, ones, c_size_t(1), NCCL_INT32, NCCL_SUM, comm, None)
    cuda("cuMemcpyDtoH_v2", byref(total), ones, c_size_t(4))
    nccl("ncclCommDestroy", comm)
    if total.value != ranks:
        raise OSError(f"the sum of {ranks} ones is {total.value}")
    return total.value


QUESTIONS: dict[str, Callable[[], object]] = {
    question.__name__: question
    for question in [describe_gpu, copy_on_gpu, copy_on_host, touch_gpu, sum_through_nccl]
}

if __name__ == "__main__":
    try:
        print(json.dumps(QUESTIONS[sys.argv[1]]()))
    except OSError as cause:
        sys.exit(str(cause))
