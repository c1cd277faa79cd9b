# bindings/workspace.py mirrors this project into the cache and adds generated/ and pybind11/.
cmake_minimum_required(VERSION 3.24)
project(pyllama LANGUAGES C CXX)

if(NOT EXISTS "${PROJECT_SOURCE_DIR}/generated")
  message(FATAL_ERROR "This project needs generated sources. Run `python build.py native`.")
endif()
include(generated/pin.cmake)

set(PYLLAMA_CPU native CACHE STRING "CPU plugins: `native` for this machine, `all` for a wheel")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(ORIGIN $ORIGIN)
if(APPLE)
  set(ORIGIN @loader_path)
endif()
set(CMAKE_INSTALL_RPATH ${ORIGIN})

# See bindings/symbols.py.
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX,CUDA>:SHELL:-include \"${PROJECT_SOURCE_DIR}/generated/renamed.h\">")
if(CMAKE_EXECUTABLE_FORMAT STREQUAL ELF)
  add_link_options("LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map" LINKER:-Bsymbolic)
endif()

include(cmake/engine.cmake)

# Targets live in folders of their own: scikit-build-core empties the top one's objects whenever the
# build environment is new, which with pip is every time.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
set(CMAKE_INSTALL_RPATH ${ORIGIN}/lib)
add_subdirectory(capi)
add_subdirectory(native)
