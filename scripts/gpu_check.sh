#!/usr/bin/env bash
# Checks and times the CUDA kernels. Then, if PyTorch and the native libraries are here, builds the
# package and runs the GPU tests and benchmarks. Never uses the network.
# usage: gpu_check.sh PYTHON NATIVE_PREFIX
set -euo pipefail
python=$1 native=$2

if [[ -z ${TORCH_CUDA_ARCH_LIST:-} ]] && command -v nvidia-smi >/dev/null; then
  TORCH_CUDA_ARCH_LIST=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | sort -u | xargs)
  export TORCH_CUDA_ARCH_LIST
fi

cmake -S tests/cuda -B build/gpu-kernels
cmake --build build/gpu-kernels --parallel "$MAX_JOBS"
build/gpu-kernels/gpu_check

if command -v compute-sanitizer >/dev/null; then
  for tool in memcheck racecheck synccheck initcheck; do
    compute-sanitizer --tool "$tool" --error-exitcode 1 build/gpu-kernels/gpu_check --quick | tail -n 20
  done
else
  echo "NOT RUN: compute-sanitizer, which is not on PATH"
fi

if [[ -f build/gpu-bundle.tar.gz && ! -d $native ]]; then
  mkdir -p "$native"
  tar -xzf build/gpu-bundle.tar.gz -C "$native"
fi
if ! cmake -S . -B build/gpu-package -DDLINSPECT_CUDA=ON \
  "-DPython_EXECUTABLE=$(command -v "$python")" >build/gpu-package.log 2>&1; then
  echo "NOT RUN: the GPU tests and the step benchmark, since the package cannot be configured here."
  echo "See build/gpu-package.log; 'make gpu-bundle' on another machine packs the native libraries."
  exit 0
fi
# The tests do not use the command, whose libzip needs further libraries that the bundle lacks.
cmake --build build/gpu-package --parallel "$MAX_JOBS" --target _C
site=$PWD/build/gpu-site
rm -rf "$site"
mkdir -p "$site"
tar -C torch_ops -c --exclude '*.so' --exclude _build.py dlinspect | tar -C "$site" -x
cmake --install build/gpu-package --component package --prefix "$site" >/dev/null

export PYTHONPATH=$site:$native/python
"$python" -m pytest -q -m gpu tests/python/product/test_gpu.py
"$python" benchmarks/step_overhead.py --device cuda
