// ggml's threads spin while they wait for each other, so more of them than CPUs stall all. Contexts
// therefore take turns, whenever together they would need too many.
#pragma once

#include "llama.h"

// Waits for the CPUs that a context's step needs, and holds them for as long as it lives.
class Turn {
  public:
    explicit Turn(const llama_context *context);
    ~Turn();
    Turn(const Turn &) = delete;

  private:
    const llama_context *context;
    int taken = 0;
};
