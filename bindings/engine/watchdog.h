// Makes a stretch of single-threaded engine code safe to run on hostile input.
#pragma once

#include "llama.h"

// Until it is called again with 0, an assert in this thread throws instead of aborting. So does an
// allocation, once the thread has used `seconds` of processor time or allocated too much.
extern "C" LLAMA_API void pyllama_watch(double seconds);

struct Watchdog {
    explicit Watchdog(double seconds) { pyllama_watch(seconds); }
    ~Watchdog() { pyllama_watch(0); }
};
