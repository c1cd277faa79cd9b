// Stands in for common/log.cpp, which prints from a thread of its own. Messages join the engine's.
#include <cstdarg>
#include <cstdio>

#include "llama.h"
#include "log.h"

int common_log_get_verbosity_thold() { return LOG_LEVEL_WARN; }
bool common_log_get_jsonl() { return false; }
common_log *common_log_main() { return nullptr; }
void common_log_add_json(common_log *, const char *, const common_json &) {}
void common_log_set_prefix(common_log *, bool) {}
void common_log_set_timestamps(common_log *, bool) {}

void common_log_default_callback(ggml_log_level level, const char *text, void *) {
    ggml_log_callback callback;
    void *user_data;
    llama_log_get(&callback, &user_data);
    callback(level, text, user_data);
}

void common_log_add(common_log *, ggml_log_level level, const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    std::vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    common_log_default_callback(level, text, nullptr);
}
