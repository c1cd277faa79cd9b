add_executable(pyllama-child main.cpp)
target_link_libraries(pyllama-child PRIVATE llama ggml ${CMAKE_DL_LIBS})
set_target_properties(pyllama-child PROPERTIES INSTALL_RPATH ${ORIGIN})
install(TARGETS pyllama-child DESTINATION pyllama/capi/lib)
