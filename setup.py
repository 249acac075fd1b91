"""Hands the build to CMake. CMAKE_ARGS passes options, such as -DDLINSPECT_CUDA=OFF."""

import os
import shlex
import shutil
import subprocess
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

from setuptools import Command, Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
BUILD = ROOT / os.environ.get("DLINSPECT_BUILD_DIR", "build/package")


@cache
def build() -> None:
    configure = [
        "cmake",
        "-S",
        str(ROOT),
        "-B",
        str(BUILD),
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    if shutil.which("ninja") and not (BUILD / "CMakeCache.txt").exists():
        configure.append("-GNinja")
    subprocess.run([*configure, *shlex.split(os.environ.get("CMAKE_ARGS", ""))], check=True)
    jobs = os.environ.get("MAX_JOBS") or str(min(len(os.sched_getaffinity(0)), 16))
    subprocess.run(["cmake", "--build", str(BUILD), "--parallel", jobs], check=True)


def install(component: str, prefix: Path) -> None:
    build()
    options = ["--component", component, "--prefix", str(prefix.resolve())]
    subprocess.run(["cmake", "--install", str(BUILD), *options], check=True)


class BuildPackage(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        in_source = self.inplace or self.editable_mode
        install("package", ROOT / "torch_ops" if in_source else Path(self.build_lib))


class BuildCommand(Command):  # type: ignore[misc]
    """Stands in for build_scripts, which can only copy Python scripts."""

    user_options = ()

    def initialize_options(self) -> None:
        self.build_dir: str | None = None

    def finalize_options(self) -> None:
        self.set_undefined_options("build", ("build_scripts", "build_dir"))

    def get_source_files(self) -> list[str]:
        return []

    def run(self) -> None:
        install("command", BUILD / "staged")
        shutil.copytree(BUILD / "staged" / "bin", str(self.build_dir), dirs_exist_ok=True)


setup(
    install_requires=["torch=={}.{}.*".format(*version("torch").split(".")[:2])],
    ext_modules=[Extension("dlinspect._C", sources=[])],
    scripts=["dlinspect"],
    cmdclass={"build_ext": BuildPackage, "build_scripts": BuildCommand},
)
