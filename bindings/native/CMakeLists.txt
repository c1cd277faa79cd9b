# The parts of upstream's common/ that we need: all but its command line, downloads and log. They are
# linked into our module, whose symbols are hidden, so no other copy of common/ can displace them.
set(common "${ENGINE_SOURCE}/common")
file(GLOB common_sources
  "${common}/chat*.cpp" "${common}/json*.cpp" "${common}/ngram*.cpp"
  "${common}/jinja/*.cpp" "${common}/parsers/*.cpp")
foreach(name common fit peg-parser reasoning-budget sampling speculative trie unicode)
  list(APPEND common_sources "${common}/${name}.cpp")
endforeach()
set(LLAMA_BUILD_NUMBER 0)
configure_file("${common}/build-info.cpp.in" build-info.cpp)

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_library(common STATIC ${common_sources} "${CMAKE_CURRENT_BINARY_DIR}/build-info.cpp" common_log.cpp)
target_include_directories(common PUBLIC "${common}")
target_link_libraries(common PUBLIC llama PRIVATE vendor::nlohmann)
target_compile_options(common PRIVATE $<$<CONFIG:Release>:-O2>)
set_source_files_properties("${common}/json-schema-to-grammar.cpp" PROPERTIES
  COMPILE_OPTIONS "-include${CMAKE_CURRENT_SOURCE_DIR}/logged_stderr.h")
set_source_files_properties("${common}/fit.cpp" PROPERTIES  # see memory.cpp
  COMPILE_DEFINITIONS pyllama_llama_log_set=keep_the_logger)

Python_add_library(_native MODULE WITH_SOABI
  module.cpp chat.cpp context.cpp grammar.cpp heads.cpp logits.cpp mapped_weights.cpp media.cpp memory.cpp
  peg.cpp progress.cpp sampling.cpp speech.cpp tap.cpp cpu_lease.cpp vocab.cpp)
target_include_directories(_native PRIVATE ../engine ../pybind11 "${ENGINE_SOURCE}/src")
target_link_libraries(_native PRIVATE common mtmd)
install(TARGETS _native DESTINATION pyllama/capi)

# Without this GCC will not vectorise a loop that compares floats.
set_source_files_properties(logits.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
