// Asks for memory before it is needed, a few lines at a time between other work: asking for much at
// once would stall until it came. The processor's own prefetcher loses track of so many rows.
#pragma once

#include "graph/workshop.h"

namespace pyllama {
namespace {

// Addresses are numbers here, since they may lie past a tensor's end.
class Ahead {
  public:
    Ahead() = default;
    Ahead(const char *base, size_t offset, size_t bytes, int64_t rows, size_t stride)
        : at(reinterpret_cast<uintptr_t>(base) + offset), row_end(at + bytes), bytes(bytes), stride(stride), rows(rows) {}

    void fetch_line() {
        if (!rows) return;
        prefetch(at);
        if ((at = (at | (kCacheLine - 1)) + 1) < row_end) return;
        row_end += stride, at = row_end - bytes, --rows;
    }

    void fetch(int64_t lines) {
        while (lines--) fetch_line();
    }

  private:
    uintptr_t at = 0, row_end = 0;
    size_t bytes = 0, stride = 0;
    int64_t rows = 0;
};

// For memory that is all in one piece.
class Stream {
  public:
    Stream(const char *base, size_t offset) : at(reinterpret_cast<uintptr_t>(base) + offset) {}

    void fetch(size_t bytes) {
        for (size_t done = 0; done < bytes; done += kCacheLine) prefetch(at + done);
        at += bytes;
    }

  private:
    uintptr_t at;
};

}  // namespace
}  // namespace pyllama
