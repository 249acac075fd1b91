find_package(Threads REQUIRED GLOBAL)
find_package(fmt 8 REQUIRED GLOBAL)
find_package(nlohmann_json 3.10 REQUIRED GLOBAL)
find_package(yaml-cpp REQUIRED)
find_package(CLI11 2 REQUIRED)
find_path(PCRE2_INCLUDE_DIR pcre2.h REQUIRED)
find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)

# yaml-cpp's target got its namespace in 0.8.
set(yaml_cpp $<IF:$<TARGET_EXISTS:yaml-cpp::yaml-cpp>,yaml-cpp::yaml-cpp,yaml-cpp>)

set(generated ${PROJECT_BINARY_DIR}/generated)
set(default_config ${PROJECT_SOURCE_DIR}/configs/default.yaml)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${default_config})
file(READ ${default_config} DEFAULT_YAML)
configure_file(config/default_yaml.h.in ${generated}/csrc/config/default_yaml.h @ONLY)
configure_file(version.h.in ${generated}/csrc/version.h @ONLY)

# PyTorch's include folder holds another version of fmt. One binary must not mix the two, so ours
# gets a folder that comes first; the system's own include folder always comes last.
find_path(FMT_PARENT_DIR fmt/format.h HINTS ${fmt_DIR}/../../../include REQUIRED)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/fmt_first)
file(CREATE_LINK ${FMT_PARENT_DIR}/fmt ${PROJECT_BINARY_DIR}/fmt_first/fmt SYMBOLIC)

add_library(dlinspect_core STATIC
  capture/agreement.cc capture/exchange_layout.cc capture/manifest.cc capture/plan.cc
  capture/readout.cc capture/selection.cc capture/silent_slots.cc
  config/config.cc config/features.cc config/node.cc config/pattern.cc config/schedule.cc
  config/selector.cc config/stat_lists.cc config/stat_names.cc config/targets.cc config/yaml.cc
  naming/walker.cc
  record/format.cc record/reader.cc record/record_file.cc record/run_folder.cc record/writer.cc
  text/words.cc)
target_include_directories(dlinspect_core PUBLIC ${generated})
target_include_directories(dlinspect_core SYSTEM PUBLIC ${PROJECT_BINARY_DIR}/fmt_first
                                                 PRIVATE ${PCRE2_INCLUDE_DIR})
target_link_libraries(dlinspect_core
  PUBLIC dlinspect_common fmt::fmt-header-only nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE ${yaml_cpp} ${PCRE2_LIBRARY})

add_executable(dlinspect_cli cli/check.cc cli/main.cc)
target_link_libraries(dlinspect_cli PRIVATE dlinspect_core CLI11::CLI11)
set_target_properties(dlinspect_cli PROPERTIES
  OUTPUT_NAME dlinspect
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
install(TARGETS dlinspect_cli DESTINATION bin COMPONENT command)
