// Compiled into libllama, whose calls of operator new come through here. A grammar can
// send the engine into an endless or exponential loop, but every such loop allocates.
#include "watchdog.h"

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <stdexcept>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace {

constexpr size_t kMaxBytes = size_t{1} << 30;  // in all, freed or not

struct Watch {
    double deadline;  // 0 when the thread is not watched
    size_t bytes, allocations;
};
thread_local Watch watch;

double thread_seconds() {
#ifdef _WIN32
    FILETIME unused, user;
    GetThreadTimes(GetCurrentThread(), &unused, &unused, &unused, &user);
    return (user.dwHighDateTime * 0x1p32 + user.dwLowDateTime) * 1e-7;
#else
    timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
#endif
}

// Without a hook, ggml starts a debugger on the dying process.
void on_abort(const char *message) {
    if (watch.deadline) throw std::runtime_error(message);
    std::fprintf(stderr, "llama.cpp aborted: %s\n", message);
}

const auto previous_hook = ggml_set_abort_callback(on_abort);

void charge(size_t size) {
    Watch &own = watch;
    if (own.deadline && ((own.bytes += size) > kMaxBytes || (++own.allocations % 256 == 0 && thread_seconds() > own.deadline))) {
        own.deadline = 0;  // unwinding may allocate too
        throw std::runtime_error("it takes too much time or memory: it is ambiguous or left-recursive");
    }
}

int log_first_line(const char *format, va_list arguments) {
    char text[200];
    const int length = std::vsnprintf(text, sizeof text - 1, format, arguments);
    std::strcpy(text + std::strcspn(text, "\n"), "\n");  // the rest repeats the grammar
    ggml_log_callback log;
    void *user_data;
    llama_log_get(&log, &user_data);
    log(GGML_LOG_LEVEL_ERROR, text, user_data);
    return length;
}

}  // namespace

extern "C" void pyllama_watch(double seconds) { watch = {seconds ? thread_seconds() + seconds : 0, 0, 0}; }

#if defined(WRAPS_CALLS)
extern "C" void *__real__Znwm(size_t size);

extern "C" void *__wrap__Znwm(size_t size) {
    charge(size);
    return __real__Znwm(size);
}
#elif defined(_WIN32)
// On Windows this replaces it in one DLL alone. The runtime's operator delete calls free.
void *operator new(size_t size) {
    charge(size);
    if (void *memory = std::malloc(size ? size : 1)) return memory;
    throw std::bad_alloc();
}
#else
// It has operator new's symbol but is hidden, so only this library binds to it.
extern "C" __attribute__((visibility("hidden"))) void *_Znwm(size_t size) {
    static const auto programs_own = reinterpret_cast<void *(*)(size_t)>(dlsym(RTLD_DEFAULT, "_Znwm"));
    charge(size);
    return programs_own(size);
}
#endif

int print_or_log(FILE *file, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int length = file == stderr && watch.deadline ? log_first_line(format, arguments) : std::vfprintf(file, format, arguments);
    va_end(arguments);
    return length;
}
