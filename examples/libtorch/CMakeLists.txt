# From the repository's root, after `make build`:
#   cmake -S examples/libtorch -B build/libtorch \
#     -DCMAKE_PREFIX_PATH="$(.venv/bin/python -c 'import dlinspect; print(dlinspect.cmake_prefix_path)')"
#   cmake --build build/libtorch
#   .venv/bin/python examples/export_model.py build/libtorch/model.pt
#   build/libtorch/run_exported build/libtorch/model.pt
#   build/libtorch/observe_module
cmake_minimum_required(VERSION 3.24)
project(dlinspect_examples LANGUAGES CXX)

find_package(dlinspect REQUIRED)

foreach(program run_exported observe_module)
  add_executable(${program} ${program}.cc)
  target_link_libraries(${program} PRIVATE dlinspect::dlinspect)
endforeach()
