# Upstream's libraries, unpatched, under names of our own.
set(LLAMA_BUILD_COMMIT ${ENGINE_COMMIT})
set(LLAMA_BUILD_NUMBER 0)
set(LLAMA_BUILD_MTMD ON)
set(LLAMA_BUILD_COMMON OFF)  # it links an HTTP client; native/ compiles the parts that we need
set(LLAMA_ALL_WARNINGS OFF)
set(LLAMA_OPENSSL OFF)
set(LLAMA_SUBPROCESS OFF)

if(PYLLAMA_CPU STREQUAL all)
  set(GGML_CPU_ALL_VARIANTS ON)
elseif(PYLLAMA_CPU STREQUAL native)
  foreach(feature SSE42 AVX AVX2 BMI2 FMA F16C)  # on by default, whatever this processor has
    set(GGML_${feature} OFF)
  endforeach()
else()
  message(FATAL_ERROR "PYLLAMA_CPU is `native` or `all`, not `${PYLLAMA_CPU}`.")
endif()

unset(GGML_AVAILABLE_BACKENDS CACHE)  # or it would still list the other choice's plugins
add_subdirectory("${ENGINE_SOURCE}" engine EXCLUDE_FROM_ALL)

if(PYLLAMA_CPU STREQUAL native AND (PYLLAMA_RUNS_HERE OR NOT CMAKE_CROSSCOMPILING))
  target_compile_options(ggml-cpu PRIVATE ${NATIVE_FLAG})
endif()

set(cpu_plugins ${GGML_AVAILABLE_BACKENDS})
list(FILTER cpu_plugins INCLUDE REGEX "^ggml-cpu")
include(cmake/kernels.cmake)

target_sources(llama PRIVATE "${PROJECT_SOURCE_DIR}/engine/watchdog.cpp")
set_property(SOURCE "${ENGINE_SOURCE}/src/llama-grammar.cpp" TARGET_DIRECTORY llama
  PROPERTY COMPILE_OPTIONS "-include${PROJECT_SOURCE_DIR}/engine/logged_grammar_errors.h")
if(CMAKE_EXECUTABLE_FORMAT STREQUAL ELF AND CMAKE_SIZEOF_VOID_P EQUAL 8)
  target_link_options(llama PRIVATE LINKER:--wrap=_Znwm)
  set_property(SOURCE "${PROJECT_SOURCE_DIR}/engine/watchdog.cpp" TARGET_DIRECTORY llama
    PROPERTY COMPILE_DEFINITIONS WRAPS_CALLS)
endif()

set(libraries ggml-base ggml llama mtmd)
foreach(library ${libraries})
  adopt(${library})
endforeach()

foreach(target ${libraries} ${cpu_plugins})
  set_property(TARGET ${target} PROPERTY VERSION)
  set_property(TARGET ${target} PROPERTY SOVERSION)
  if(CMAKE_EXECUTABLE_FORMAT STREQUAL ELF)
    target_link_options(${target} PRIVATE LINKER:--no-undefined)
  elseif(ZIG)
    export_our_names(${target})
  endif()
  install(FILES $<TARGET_FILE:${target}> DESTINATION pyllama/capi/lib)
endforeach()
install(FILES ${PYLLAMA_PLUGINS} DESTINATION pyllama/capi/lib)

# All that `pyllama backend install` compiles from.
set(kit pyllama/capi/kit)
install(FILES plugin/CMakeLists.txt DESTINATION ${kit}/plugin)
install(FILES cmake/isolation.cmake cmake/exports.map cmake/exports.txt DESTINATION ${kit}/cmake)
install(FILES engine/stamp.c DESTINATION ${kit}/engine)
install(FILES generated/renamed.h DESTINATION ${kit}/generated)
set(ggml "${ENGINE_SOURCE}/ggml")
file(GLOB ggml_files LIST_DIRECTORIES false "${ggml}/src/*")
install(FILES ${ggml_files} DESTINATION ${kit}/ggml/src)
install(FILES "${ggml}/CMakeLists.txt" DESTINATION ${kit}/ggml)
install(FILES "${ggml}/src/ggml-cpu/ggml-cpu-impl.h" DESTINATION ${kit}/ggml/src/ggml-cpu)
install(DIRECTORY "${ggml}/cmake" "${ggml}/include" DESTINATION ${kit}/ggml)
foreach(backend cuda metal rpc vulkan)
  install(DIRECTORY "${ggml}/src/ggml-${backend}" DESTINATION ${kit}/ggml/src)
endforeach()

# Upstream's converter, for the checkpoints that our importer does not know.
install(FILES "${ENGINE_SOURCE}/convert_hf_to_gguf.py" DESTINATION pyllama/capi/converter)
install(DIRECTORY "${ENGINE_SOURCE}/conversion" DESTINATION pyllama/capi/converter)
install(DIRECTORY "${ENGINE_SOURCE}/gguf-py/gguf" DESTINATION pyllama/capi/converter/gguf-py)

# For the conformance tests, and for users' own C code.
install(DIRECTORY "${ENGINE_SOURCE}/ggml/include/" DESTINATION pyllama/capi/include)
install(FILES
  "${ENGINE_SOURCE}/include/llama.h"
  "${ENGINE_SOURCE}/tools/mtmd/mtmd.h"
  "${ENGINE_SOURCE}/tools/mtmd/mtmd-helper.h"
  generated/renamed.h
  DESTINATION pyllama/capi/include)
if(ZIG)
  cmake_path(GET ZIG PARENT_PATH zig_folder)
  install(FILES "${zig_folder}/LICENSE" RENAME LICENSE-zig DESTINATION pyllama/capi/licenses)
  install(FILES "${zig_folder}/lib/libcxx/LICENSE.TXT" RENAME LICENSE-llvm DESTINATION pyllama/capi/licenses)
  install(FILES "${zig_folder}/lib/libc/mingw/COPYING" RENAME LICENSE-mingw-w64 DESTINATION pyllama/capi/licenses)
endif()
install(FILES "${ENGINE_SOURCE}/LICENSE" RENAME LICENSE-llama.cpp DESTINATION pyllama/capi/licenses)
install(DIRECTORY "${ENGINE_SOURCE}/licenses/" "${ENGINE_SOURCE}/vendor/hash"
  DESTINATION pyllama/capi/licenses FILES_MATCHING PATTERN LICENSE*)
