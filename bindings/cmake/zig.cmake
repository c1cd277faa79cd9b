# Windows is built with the clang in the `ziglang` package. It brings its own headers and linker, links
# its C++ runtime into each library, and shares Python's C runtime. bindings/compiler.py gives ZIG.
set(CMAKE_C_COMPILER "${ZIG}" cc -target ${ZIG_TARGET})
set(CMAKE_CXX_COMPILER "${ZIG}" c++ -target ${ZIG_TARGET})
set(CMAKE_RC_COMPILER "${ZIG}")  # CMake insists on one, and nothing here has resources
set(CMAKE_AR "${ZIG}")
foreach(language C CXX)
  set(CMAKE_${language}_CREATE_STATIC_LIBRARY "<CMAKE_AR> ar rcs <TARGET> <OBJECTS>")
  list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES CMAKE_${language}_CREATE_STATIC_LIBRARY)
  # zig compiles its runtimes when it first links, and again for each mode. So CMake's checks link nothing.
  set(CMAKE_${language}_COMPILER_ID_FLAGS_ALWAYS -c)
  set(CMAKE_${language}_FLAGS_INIT "-O2 -s -fomit-frame-pointer")
endforeach()
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_TRY_COMPILE_CONFIGURATION Release)
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# For this compiler the engine marks no exports, and the linker would export the C++ runtime too.
function(export_our_names target)
  set(stem "${CMAKE_BINARY_DIR}/exports/${target}")
  file(GENERATE OUTPUT "${stem}.objects" CONTENT "$<TARGET_OBJECTS:${target}>")
  set_target_properties(${target} PROPERTIES LINK_FLAGS "\"${stem}.def\"")
  foreach(language C CXX)
    set_property(TARGET ${target} PROPERTY ${language}_LINKER_LAUNCHER
      "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/cmake/exports.py" "${stem}.objects" "${stem}.def")
  endforeach()
endfunction()
