// Reading a page that a mapped file has lost raises SIGBUS. That happens when it is cut short or copied
// over, or when its disk goes away. Windows lets nobody cut a mapped file.
#pragma once

#include "llama.h"

// While one lives, such pages of the model's weights read as zeros. The handler is there only so long.
class LostPages {
  public:
    explicit LostPages(const llama_model *model);
    ~LostPages();
    LostPages(const LostPages &) = delete;
    LostPages &operator=(const LostPages &) = delete;

    bool were_read() const { return is_harmed; }
    static void forget_other_threads();  // after a fork

  private:
    friend struct Rescue;
    const llama_model *model;
    LostPages *next = nullptr;
    volatile bool is_harmed = false;
};
