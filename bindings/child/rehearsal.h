#pragma once

// From now on, each graph that the engine plans for the CPU is rehearsed, and never computed.
// `after` is called at the end of each.
void rehearse_graphs(void (*after)() = nullptr);
