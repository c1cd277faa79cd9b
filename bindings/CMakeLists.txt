# bindings/workspace.py mirrors this project into the cache and adds generated/ and pybind11/.
cmake_minimum_required(VERSION 3.24)

if(NOT EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/generated")
  message(FATAL_ERROR "This project needs generated sources. Run `python build.py native`.")
endif()
include(generated/pin.cmake)
if(ZIG)
  include(cmake/zig.cmake)
endif()
project(pyllama LANGUAGES C CXX)

set(PYLLAMA_CPU native CACHE STRING "CPU plugins: `native` for this machine, `all` for a wheel")
set(PYLLAMA_RUNS_HERE OFF CACHE BOOL "Whether a cross-compiled build is for this processor")
set(PYLLAMA_PLUGINS "" CACHE STRING "The files of other plugins, which bindings/backend.py has built")

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/isolation.cmake)
include(cmake/engine.cmake)

# Targets live in folders of their own: scikit-build-core empties the top one's objects whenever the
# build environment is new, which with pip is every time.
set(Python_SOABI ${SKBUILD_SOABI})  # the target's, when cross-compiling
set(CMAKE_INSTALL_RPATH ${ORIGIN}/lib)
if(WIN32)
  add_compile_definitions(NOMINMAX WIN32_LEAN_AND_MEAN)  # or min, max and small are macros
endif()
add_subdirectory(capi)
add_subdirectory(native)
add_subdirectory(child)

if(PYLLAMA_QUICK_FLAGS)  # for a shorter compile of what does no arithmetic
  foreach(target llama mtmd common _cffi _native pyllama-child)
    target_compile_options(${target} PRIVATE ${PYLLAMA_QUICK_FLAGS})
  endforeach()
endif()

if(PYLLAMA_OWN_FLAGS)  # for checks that are wanted of our files, and not of upstream's
  file(GLOB own_sources */*.cpp kernels/*/*.cpp)
  set_source_files_properties(${own_sources} TARGET_DIRECTORY ggml-base llama _cffi _native pyllama-child
    PROPERTIES COMPILE_FLAGS "${PYLLAMA_OWN_FLAGS}")
endif()
