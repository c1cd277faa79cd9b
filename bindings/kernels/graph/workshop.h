// What a kernel works with: the threads, and memory that lasts from one graph to the next.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "crew.h"
#include "groups.h"
#include "strands.h"
#include "units.h"

namespace pyllama {

constexpr size_t kCacheLine = 64;
constexpr int kTasksEach = 4;  // at least, so that a slow thread's last one is a small part of a job

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T>
T *row_of(const ggml_tensor *tensor, int64_t i1, int64_t i2, int64_t i3 = 0) {
    return reinterpret_cast<T *>(static_cast<char *>(tensor->data) + i1 * tensor->nb[1] + i2 * tensor->nb[2] + i3 * tensor->nb[3]);
}

struct Scratch {
    char *shared, *first_own;
    size_t own_bytes;

    char *of(int thread) const { return first_own + thread * own_bytes; }
};

class Workshop {
  public:
    explicit Workshop(const ggml_threadpool_params &params) : crew(params) {}

    // Valid until the next call, and not cleared.
    Scratch scratch(size_t shared_bytes, size_t own_bytes) {
        shared_bytes = round_up(shared_bytes, kCacheLine), own_bytes = round_up(own_bytes, kCacheLine);
        if (const size_t lines = (shared_bytes + own_bytes * crew.size()) / kCacheLine; lines > capacity) {
            capacity = 0, memory.reset();
            memory.reset(new Line[lines]), capacity = lines;
        }
        char *start = reinterpret_cast<char *>(memory.get());
        return {start, start + shared_bytes, own_bytes};
    }

    int64_t tasks_wanted() const { return crew.threads() > 1 ? kTasksEach * crew.threads() : 1; }

    // Layers share a mask that is an input. Each has its own of any other kind, which is not kept.
    const Strands &strands_for(const ggml_tensor *op) {
        const ggml_tensor *mask = op->src[3];
        if (!mask || mask->op != GGML_OP_NONE) return passing_strands.emplace(op);
        return strands.try_emplace({mask, op->src[5]}, op).first->second;
    }

    Crew crew;
    Groups groups;
    Units units;
    std::map<std::pair<const ggml_tensor *, const ggml_tensor *>, Strands> strands;  // by mask and rows, for one graph

  private:
    struct alignas(kCacheLine) Line {
        char bytes[kCacheLine];
    };

    std::optional<Strands> passing_strands;
    std::unique_ptr<Line[]> memory;
    size_t capacity = 0;
};

}  // namespace pyllama
