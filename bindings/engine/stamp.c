// Compiled into each engine library, so that the import can tell which source it came from.
#ifdef _WIN32
__declspec(dllexport)
#else
__attribute__((visibility("default")))
#endif
const char *STAMP_FUNCTION(void) { return ENGINE_STAMP; }
