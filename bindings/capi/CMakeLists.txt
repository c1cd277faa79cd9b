Python_add_library(_cffi MODULE WITH_SOABI ../generated/cffi.cpp log.cpp)
target_include_directories(_cffi PRIVATE .)
target_link_libraries(_cffi PRIVATE llama mtmd ggml)
target_compile_definitions(_cffi PRIVATE _CFFI_NO_LIMITED_API "_PYLLAMA_STAMP=\"${ENGINE_STAMP}\"")
# Argument conversion gains nothing from more, and compiles in half the time.
target_compile_options(_cffi PRIVATE -O1 -Wno-deprecated-declarations)
install(TARGETS _cffi DESTINATION pyllama/capi)

# Lets the import name both sides of a mismatch even when the module itself would fail to load.
file(CONFIGURE OUTPUT stamp.txt CONTENT "${ENGINE_STAMP}")
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/stamp.txt" DESTINATION pyllama/capi)
