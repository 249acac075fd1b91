"""`dlinspect info`, and what a build says when it lacks libraries."""

import platform
import re
import subprocess
from pathlib import Path

import torch

import dlinspect
from commands import BIN, ROOT, answer, output
from dlinspect import _build


def test_info_describes_this_build():
    info = answer("info")
    assert (info["version"], info["torch"]) == (dlinspect.__version__, torch.__version__)
    assert info["python"] == platform.python_version()
    assert bool(info["cuda"]) == bool(info["cuda_architectures"]) == _build.CUDA
    assert all(re.fullmatch(r"\d+(\.\d+)+", version) for version in info["libraries"].values())
    if " avx2 " in Path("/proc/cpuinfo").read_text():
        assert info["simd_target"].startswith("AVX")
    assert re.search(rf"SIMD target +{info['simd_target']}\n", output("info"))


def test_all_missing_libraries_are_named_as_the_manual_names_them():
    hide = "-DCMAKE_FIND_ROOT_PATH=/nonexistent"
    kinds = [f"-DCMAKE_FIND_ROOT_PATH_MODE_{k}=ONLY" for k in ("PACKAGE", "LIBRARY", "INCLUDE")]
    configure = [BIN / "cmake", "-S", ROOT, "-B", "build", "-DDLINSPECT_TORCH=OFF", hide, *kinds]
    error = subprocess.run(configure, capture_output=True, text=True).stderr
    manual = (ROOT / "docs/install.md").read_text()
    for command in ("sudo apt-get install", "conda install -c conda-forge"):
        [packages] = re.findall(f"{command} (.*)", error)
        assert len(packages.split()) == 7
        assert packages in manual
