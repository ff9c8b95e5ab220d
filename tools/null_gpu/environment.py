"""Builds the null driver, and gives the environment in which a process has the null GPU."""

import hashlib
import importlib.metadata
import os
import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
SCRATCH = HERE.parents[1] / "outputs/null_gpu"
_PACKAGES = Path(sysconfig.get_path("platlib"))
# The runtime's headers include crt/, which only Triton's copy of them has.
_HEADERS = ("nvidia/cu13/include", "nvidia/nccl/include", "triton/backends/nvidia/include")
_LIBRARIES = (
    "nvidia/cu13/lib/libcudart.so.*",
    "nvidia/cu13/lib/libcublas*.so.*",
    "nvidia/nccl/lib/libnccl.so.*",
)


class Card(NamedTuple):
    major: int
    minor: int
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_kib: int  # for one thread block
    memory_mib: int  # as torch reports it
    name: str


# By the planner's names. The figures are independent of the planner's, which they check.
CARDS = {
    "t4": Card(7, 5, 40, 1024, 64, 14_930, "Tesla T4"),
    "a100": Card(8, 0, 108, 2048, 163, 81_153, "NVIDIA A100-SXM4-80GB"),
    "a100_40gb": Card(8, 0, 108, 2048, 163, 40_442, "NVIDIA A100-SXM4-40GB"),
    "a6000": Card(8, 6, 84, 1536, 99, 48_541, "NVIDIA RTX A6000"),
    "l40s": Card(8, 9, 142, 1536, 99, 45_458, "NVIDIA L40S"),
    "rtx4090": Card(8, 9, 128, 1536, 99, 24_081, "NVIDIA GeForce RTX 4090"),
    "h100": Card(9, 0, 132, 2048, 227, 81_079, "NVIDIA H100 80GB HBM3"),
}


def environment(scratch: Path, gpu: str = "h100", gpus: int = 1) -> dict[str, str]:
    """The variables to set for a new process. `scratch` takes the driver and the caches, and may be used again."""
    scratch = scratch.resolve()
    driver, card = _built_driver(scratch), CARDS[gpu]
    figures = (gpus, *card[:4], card.shared_kib * 2**10, card.memory_mib * 2**20)

    def ahead_of(name: str, *paths: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(name)]))

    return {
        # Logs, run.json and reports name the GPU, so none of them can pass for that of a real one.
        "NULL_GPU_CARD": f"{' '.join(map(str, figures))} {card.name} (null GPU)",
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "LD_PRELOAD": str(driver),
        "LD_LIBRARY_PATH": ahead_of("LD_LIBRARY_PATH", driver.parent),
        "TRITON_LIBCUDA_PATH": str(driver.parent),
        "PYTHONPATH": ahead_of("PYTHONPATH", HERE / "site", HERE.parents[1]),
        # What is probed and tuned here means nothing, and must never reach the caches of a real GPU.
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
        "TRITON_CACHE_DIR": str(scratch / "triton"),
        "TT_EXT_CACHE": str(scratch / "tt_ext"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "PYTHONFAULTHANDLER": "1",
    }


def _built_driver(scratch: Path) -> Path:
    source = HERE / "driver.c"
    inputs = source.read_text(), Path(__file__).read_text(), importlib.metadata.version("torch")
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()
    driver = scratch / f"driver-{key[:12]}" / "libcuda.so.1"
    if driver.exists():
        return driver
    if missing := [name for name in _HEADERS if not (_PACKAGES / name).is_dir()]:
        raise SystemExit(
            f"The null GPU needs torch's build for CUDA 13 on Linux, but {_PACKAGES} has no {missing[0]}. "
            "`make install` gives that build."
        )
    driver.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        others, draft = Path(folder) / "others.c", Path(folder) / driver.name
        aliases = (f'int {name}(void) __attribute__((weak, alias("succeed")));' for name in _all_calls())
        others.write_text("\n".join(["static int succeed(void) { return 0; }", *aliases]))
        includes = [f"-I{_PACKAGES / name}" for name in _HEADERS]
        options = ["-O1", "-shared", "-fPIC", "-DCUBLASAPI=", f"-Wl,-soname,{driver.name}", *includes]
        subprocess.run(
            [os.environ.get("CC", "cc"), *options, source, others, "-o", draft, "-ldl"], check=True
        )
        # Linkers look for this name. Each step is atomic, since several processes may build at once.
        (link := Path(folder) / "libcuda.so").symlink_to(driver.name)
        link.replace(driver.with_name(link.name))
        draft.replace(driver)
    return driver


def _all_calls() -> list[str]:
    """The functions of NVIDIA's libraries. The driver does not come with pip, so its names come from its header."""
    libraries = [file for pattern in _LIBRARIES for file in _PACKAGES.glob(pattern)]
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", *libraries], text=True)
    header = (_PACKAGES / _HEADERS[0] / "cuda.h").read_text()
    names = re.findall(r" [TW] ((?:__)?(?:cuda|cublas|nccl)\w+)", symbols) + re.findall(
        r"\bcu[A-Z]\w+", header
    )
    return sorted(set(names))
