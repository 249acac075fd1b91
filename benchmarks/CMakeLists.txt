find_package(benchmark REQUIRED)

add_executable(cpp_benchmarks cpu_kernels.cc)
target_link_libraries(cpp_benchmarks PRIVATE dlinspect_cpu hwy::hwy benchmark::benchmark)
