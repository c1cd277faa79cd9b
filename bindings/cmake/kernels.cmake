# Builds kernels/ into each of ggml's CPU plugins. The engine's files are unchanged: a few of the names
# that they call are defined as ours.
set(kernels "${PROJECT_SOURCE_DIR}/kernels")
set(cpu "${ENGINE_SOURCE}/ggml/src/ggml-cpu")
file(GLOB kernel_sources CONFIGURE_DEPENDS "${kernels}/graph/*.cpp" "${kernels}/sets/*.cpp")
foreach(plugin ${cpu_plugins})
  target_sources(${plugin} PRIVATE ${kernel_sources} "${kernels}/graph/stock.c")
endforeach()

set_property(SOURCE "${cpu}/ggml-cpu.c" TARGET_DIRECTORY ggml-base PROPERTY HEADER_FILE_ONLY ON)
set_property(SOURCE "${cpu}/ggml-cpu.cpp" TARGET_DIRECTORY ggml-base PROPERTY COMPILE_DEFINITIONS
  ggml_backend_cpu_repack_buffer_type=declining_repack_type
  ggml_backend_amx_buffer_type=declining_amx_type
  ggml_graph_plan=crew_graph_plan
  ggml_graph_compute=crew_graph_compute
  ggml_threadpool_new=crew_threadpool_new
  ggml_threadpool_free=crew_threadpool_free
  ggml_threadpool_pause=crew_threadpool_pause)
set_property(SOURCE "${ENGINE_SOURCE}/src/llama-kv-cache.cpp" TARGET_DIRECTORY llama
  PROPERTY COMPILE_OPTIONS "-include${PROJECT_SOURCE_DIR}/engine/cell_positions.h")

# A compiler that fused operations in one instance of a template and not in another would make a
# token's result depend on its batch.
set_source_files_properties(${kernel_sources} TARGET_DIRECTORY ggml-base PROPERTIES
  COMPILE_OPTIONS -ffp-contract=off
  INCLUDE_DIRECTORIES "${kernels};${ENGINE_SOURCE}/src;${ENGINE_SOURCE}/include")
