"""What the compilers produced, and which way the dependencies point."""

import graphlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dlinspect
from dlinspect import _build
from support import COMMAND, ROOT

PACKAGE = Path(dlinspect.__file__).parent


def needed_libraries(binary):
    table = subprocess.run(["readelf", "-d", binary], capture_output=True, text=True, check=True)
    return " ".join(re.findall(r"NEEDED.*\[(.*)\]", table.stdout))


def test_the_command_needs_no_pytorch_and_the_ops_no_python_or_gpu_driver():
    assert "libyaml-cpp" in needed_libraries(COMMAND)
    assert not re.search("torch|c10|python", needed_libraries(COMMAND))
    assert not re.search(
        r"python|libcuda\.|libcudart", needed_libraries(PACKAGE / "libdlinspect_ops.so")
    )


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("kernels", "csrc|torch_ops|torch|ATen|c10|pybind11|Python"),
        ("csrc", "torch_ops|torch|ATen|c10|pybind11|Python"),
        ("torch_ops/ops", "pybind11|Python|torch_ops/(api|bindings|capture|straggler)"),
        ("torch_ops/straggler", "pybind11|Python|torch_ops/(bindings|capture)"),
        ("torch_ops/capture", "pybind11|Python|torch_ops/bindings"),
    ],
)
def test_dependencies_point_one_way(folder, forbidden):
    sources = [
        file for file in (ROOT / folder).rglob("*") if file.suffix in (".h", ".cc", ".cu", ".cuh")
    ]
    assert sources
    assert [
        f for f in sources if re.search(rf'#include [<"]({forbidden})[/.]', f.read_text())
    ] == []


def test_no_two_folders_need_each_other():
    needs = {}
    for top in ("kernels", "csrc", "torch_ops"):
        for file in (*ROOT.glob(f"{top}/*/*.h"), *ROOT.glob(f"{top}/*/*.c[cu]*")):
            folder = str(file.parent.relative_to(ROOT))
            included = re.findall(r'#include "(\w+/\w+)/', file.read_text())
            needs.setdefault(folder, set()).update(set(included) - {folder})
    assert "csrc/text" in needs["csrc/config"]
    assert not any("csrc/cli" in needed for needed in needs.values())
    graphlib.TopologicalSorter(needs).prepare()  # raises an error that names the cycle


def test_another_pytorch_version_is_told_how_to_rebuild():
    program = "import torch; torch.__version__ = '2.99.0'; import dlinspect"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert re.search(r"ImportError: .*but 2\.99\.0 is installed; rebuild it with", result.stderr)


@pytest.mark.skipif(not (_build.CUDA and shutil.which("nvcc")), reason="needs nvcc")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_cuda_kernels_do_not_spill_and_load_128_bits(architecture):
    kernels = {}
    for source in sorted((ROOT / "kernels" / "cuda").glob("*.cu")):
        flags = ["-std=c++20", "-O3", f"-I{ROOT}", f"-arch={architecture}"]
        subprocess.run(["nvcc", *flags, "-ptx", source, "-o", "kernel.ptx"], check=True)
        assemble = ["ptxas", "-v", f"-arch={architecture}", "kernel.ptx"]
        report = subprocess.run(assemble, capture_output=True, text=True, check=True).stderr
        assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", report)) == {"0"}, report
        for body in Path("kernel.ptx").read_text().split(".entry ")[1:]:
            kernels[body.partition("(")[0]] = body

    packets = {name: body for name, body in kernels.items() if "PacketSource" in name}
    assert len(packets) == 12  # six formats, dense and strided
    for name, body in packets.items():
        assert re.search(r"ld\.global\.nc\.(v4\.[ub]32|v2\.[ub]64)", body), name
        assert "shfl.sync.down" in body, name
        assert ("e4m3x2" in body) == ("E4M3" in name and architecture == "sm_90"), name
    casts = {name: body for name, body in kernels.items() if "cast_rows_kernel" in name}
    assert len(casts) == 4  # for the amax alone, codes, decoded values and errors
    assert all(re.search(r"ld\.global\.nc\.(v4\.[ub]32|v2\.[ub]64)", b) for b in casts.values())
    converting = [body for body in casts.values() if "cvt.rn.satfinite.e4m3x2.f32" in body]
    assert len(converting) == (3 if architecture == "sm_90" else 0)
    # They would make the result depend on timing.
    assert not re.search(r"\b(atom|red)\.\S*\.f(32|64)", "".join(kernels.values()))
