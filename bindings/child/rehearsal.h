#pragma once

// From now on, each graph that the engine plans for the CPU is rehearsed. Then `after` is called.
void rehearse_graphs(void (*after)() = nullptr);
