"""The variables under which the kit's programs find their libraries, Open MPI and one GPU."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
from pathlib import Path

from layout import EMULATOR_NAME, KIT, SOURCE

# Settings meant for the machine's own MPI, NCCL or shardplan would change what is checked.
FOREIGN = re.compile("(OMPI|OPAL|PMIX?|SLURM|SHARDPLAN|TEST|CMOCKA)_|NCCL_(?!DEBUG$)")

NCCL_ON_ONE_CARD = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_DEBUG_FILE": "/dev/stderr",  # standard output carries JSON
}


def find_tool(name: str) -> str | None:
    """A program of the CUDA toolkit, which need not be on the PATH."""
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which(name) or shutil.which(name, path=f"{toolkit}/bin")


def nvidia_folders(name: str) -> list[Path]:
    """Each `lib` or `include` of the NVIDIA wheels that came with PyTorch, and of the toolkit."""
    package, nvcc = importlib.util.find_spec("nvidia"), find_tool("nvcc")
    wheels = (package and package.submodule_search_locations) or []
    folders = [folder for root in wheels for folder in sorted(Path(root).glob(f"*/{name}"))]
    return folders + (sorted(Path(nvcc).resolve().parents[1].glob(f"{name}*")) if nvcc else [])


def library_path(kit: Path) -> str:
    """The kit's first, and then the user's, which may hold the driver."""
    loaded_later = [
        str(folder)
        for folder in nvidia_folders("lib")
        if any(folder.glob("libnccl.so.*")) or any(folder.glob("libcublas.so.*"))
    ]
    return ":".join(filter(None, [f"{kit}/lib", os.environ.get("LD_LIBRARY_PATH"), *loaded_later]))


def open_mpi(kit: Path) -> dict[str, str]:
    exports = re.findall("^export (.*)", (SOURCE / "tests/mpi-environment").read_text(), re.M)
    return dict(word.split("=", 1) for line in exports for word in line.split()) | {
        "OPAL_PREFIX": str(kit),
        "OPAL_PKGDATADIR": f"{kit}/mpi/help",
        "OPAL_SYSCONFDIR": f"{kit}/mpi",
        "OMPI_MCA_mca_base_component_path": f"{kit}/mpi/components",
        "OMPI_MCA_plm": "isolated",  # or it looks for ssh
        "PMIX_MCA_mca_base_component_path": f"{kit}/mpi/pmix",
        "PMIX_MCA_gds": "hash",
        "HWLOC_PLUGINS_PATH": f"{kit}/mpi/none",
    }


def kit_environment(scratch: Path, emulated: bool) -> dict[str, str]:
    # Search paths cannot hold every character that the kit's own path may.
    kit = scratch / "kit"
    kit.symlink_to(KIT)
    own = {name: value for name, value in os.environ.items() if not FOREIGN.match(name)}
    own |= open_mpi(kit) | NCCL_ON_ONE_CARD
    own |= {
        "PATH": f"{kit}/bin:{os.environ.get('PATH', os.defpath)}",
        "LD_LIBRARY_PATH": library_path(kit),
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN"),
        "SHARDPLAN_MPI_MODULE": f"{kit}/lib/shardplan-mpi.so",
        "SOURCE_DIR": f"{kit}/source",
        "TEST_DEVICE": "cuda",
        "OMP_WAIT_POLICY": "passive",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",
    }
    own.setdefault("HOME", str(scratch))  # Open MPI does not start without one
    if emulated:
        own["SHARDPLAN_CUDA_MODULE"] = f"{kit}/lib/{EMULATOR_NAME}"
        own["SHARDPLAN_EMULATED_GPUS"] = "1"
    return own


def private_to(folder: Path) -> dict[str, str]:
    """Two mpiruns that share a temporary folder race to make and remove their files in it."""
    return {"TMPDIR": str(folder), "SHARDPLAN_EMULATOR_FOLDER": str(folder)}
