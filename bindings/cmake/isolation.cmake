# What the engine and its plugins have in common, so that they find each other and no other ggml.
set(PYLLAMA_ROOT "${CMAKE_CURRENT_LIST_DIR}")
cmake_path(GET PYLLAMA_ROOT PARENT_PATH PYLLAMA_ROOT)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(ORIGIN $ORIGIN)
if(APPLE)
  set(ORIGIN @loader_path)
endif()
set(CMAKE_INSTALL_RPATH ${ORIGIN})

# See bindings/symbols.py.
set(renamed "${PYLLAMA_ROOT}/generated/renamed.h")
if(MSVC)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:/FI${renamed}>" "$<$<COMPILE_LANGUAGE:CUDA>:SHELL:-include \"${renamed}\">")
else()
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX,CUDA>:SHELL:-include \"${renamed}\">")
endif()
if(CMAKE_EXECUTABLE_FORMAT STREQUAL ELF)
  add_link_options("LINKER:--version-script=${PYLLAMA_ROOT}/cmake/exports.map" LINKER:-Bsymbolic)
elseif(APPLE)
  # Its loader takes an exported inline function or template from whichever library had it first.
  add_link_options("LINKER:-exported_symbols_list,${PYLLAMA_ROOT}/cmake/exports.txt")
endif()

set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
set(BUILD_SHARED_LIBS ON)
set(GGML_OPENMP OFF)  # its threads do not survive a fork, and it clashes with other runtimes
set(GGML_CCACHE OFF)
set(GGML_BACKEND_DL ON)
set(GGML_NATIVE OFF)  # upstream refuses it for plugins
set(GGML_METAL OFF)  # on Apple machines these two are on, and would load untried
set(GGML_BLAS OFF)

function(add_stamp target)
  string(MAKE_C_IDENTIFIER pyllama_stamp_${target} STAMP_FUNCTION)
  set(stamp "${CMAKE_BINARY_DIR}/stamps/${target}.c")
  file(CONFIGURE OUTPUT "${stamp}" CONTENT [[
#define STAMP_FUNCTION ${STAMP_FUNCTION}
#define ENGINE_STAMP "${ENGINE_STAMP}"
#include "${PYLLAMA_ROOT}/engine/stamp.c"
]])
  target_sources(${target} PRIVATE "${stamp}")
endfunction()

# Gives one of upstream's libraries a name of ours.
function(adopt library)
  add_stamp(${library})
  set_target_properties(${library} PROPERTIES OUTPUT_NAME pyllama-${library})
  if(WIN32)
    set_target_properties(${library} PROPERTIES PREFIX "")
  endif()
  # Versions would make symbolic links, which a wheel stores as copies.
  set_property(TARGET ${library} PROPERTY VERSION)
  set_property(TARGET ${library} PROPERTY SOVERSION)
  if(library STREQUAL ggml-base)
    # ggml.c redefines a few renamed functions as macros, harmlessly, after it has defined them.
    target_compile_options(${library} PRIVATE -w)
  endif()
endfunction()
