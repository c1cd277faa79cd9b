// A step waits for any thread that loses its CPU in the middle of a task. Contexts therefore take turns,
// whenever together they would need more threads than there are CPUs.
#pragma once

#include "llama.h"

// Waits for the CPUs that a context's step needs, and holds them for as long as it lives.
class CpuLease {
  public:
    explicit CpuLease(const llama_context *context);
    ~CpuLease();
    CpuLease(const CpuLease &) = delete;

  private:
    const llama_context *context;
    int taken = 0;
};
