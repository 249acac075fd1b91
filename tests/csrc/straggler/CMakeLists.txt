# Adds the tests of the CUPTI client to the program that links it.
add_library(cupti_tests INTERFACE)

# The stand-in is built from CUPTI's own header: the toolkit's, or the one that PyTorch's wheel brings.
file(GLOB wheel_includes ${TORCH_ROOT}/../nvidia/cu*/include)
find_path(CUPTI_INCLUDE_DIR cupti_activity.h
  HINTS ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_LIBRARY_ROOT}/extras/CUPTI/include
        ${wheel_includes})
if(NOT CUPTI_INCLUDE_DIR OR NOT DLINSPECT_HAS_CUDA)
  message(STATUS "The CUPTI client is not tested: that needs a CUDA toolkit and cupti_activity.h")
  return()
endif()

add_library(cupti_stand_in MODULE cuda_cupti_stand_in.cc)
target_include_directories(cupti_stand_in SYSTEM PRIVATE ${CUPTI_INCLUDE_DIR})
target_link_libraries(cupti_stand_in PRIVATE dlinspect_common CUDA::toolkit)
target_sources(cupti_tests INTERFACE cuda_cupti_test.cc)
target_compile_definitions(cupti_tests INTERFACE CUPTI_STAND_IN="$<TARGET_FILE:cupti_stand_in>")
add_dependencies(cupti_tests cupti_stand_in)
