// Asks for memory before it is needed. The processor's own prefetcher loses track of so many rows.
//
// Memory is fastest when it is asked for in its own order, and a few lines at a time between other work:
// of a burst, most is dropped.
#pragma once

#include <algorithm>

#include "graph/workshop.h"

namespace pyllama {
namespace {

// Addresses are numbers here, since they may lie past a tensor's end.
class Ahead {
  public:
    // `width` bytes of each of `rows`.
    Ahead(const char *base, size_t offset, size_t width, int64_t rows, size_t stride)
        : width(width == stride ? width * rows : width), stride(stride), rows(width == stride ? rows > 0 : rows),
          at(reinterpret_cast<uintptr_t>(base) + offset), row_end(at + this->width) {}

    bool is_done() const { return !rows; }

    void fetch(size_t bytes) {
        for (size_t step; bytes && rows; bytes -= step) {
            step = std::min(bytes, 2 * kCacheLine);
            prefetch(at);
            if (step > kCacheLine) prefetch(at + kCacheLine);
            if ((at += step) >= row_end) row_end += stride, at = row_end - width, --rows;
        }
    }

  private:
    size_t width, stride;
    int64_t rows;
    uintptr_t at, row_end;
};

// The same, for memory that is all in one piece and goes on.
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
