# bindings/workspace.py mirrors this project into the cache and adds generated/ and pybind11/.
cmake_minimum_required(VERSION 3.24)
project(pyllama LANGUAGES C CXX)

if(NOT EXISTS "${PROJECT_SOURCE_DIR}/generated")
  message(FATAL_ERROR "This project needs generated sources. Run `python build.py native`.")
endif()
include(generated/pin.cmake)

set(PYLLAMA_CPU native CACHE STRING "CPU plugins: `native` for this machine, `all` for a wheel")
set(PYLLAMA_PLUGINS "" CACHE STRING "The files of other plugins, which bindings/backend.py has built")

include(cmake/isolation.cmake)
include(cmake/engine.cmake)

# Targets live in folders of their own: scikit-build-core empties the top one's objects whenever the
# build environment is new, which with pip is every time.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
set(Python_SOABI ${SKBUILD_SOABI})  # the target's, when cross-compiling
set(CMAKE_INSTALL_RPATH ${ORIGIN}/lib)
if(WIN32)
  add_compile_definitions(NOMINMAX WIN32_LEAN_AND_MEAN)  # or min, max and small are macros
endif()
add_subdirectory(capi)
add_subdirectory(native)
add_subdirectory(child)

if(PYLLAMA_OWN_FLAGS)  # for checks that are wanted of our files, and not of upstream's
  file(GLOB own_sources */*.cpp kernels/*/*.cpp)
  set_source_files_properties(${own_sources} TARGET_DIRECTORY ggml-base llama _cffi _native pyllama-child
    PROPERTIES COMPILE_FLAGS "${PYLLAMA_OWN_FLAGS}")
endif()
