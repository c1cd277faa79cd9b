#include "mapped_weights.h"

#ifdef _WIN32

LostPages::LostPages(const llama_model *model) : model(model) {}
LostPages::~LostPages() = default;
void LostPages::forget_other_threads() {}

#else

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "llama-model.h"

struct Rescue {
    // A handler may take it too, since no thread reads weights while it holds it.
    struct Lock {
        Lock() {
            while (is_taken.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
        }
        ~Lock() { is_taken.store(false, std::memory_order_release); }
    };

    static inline std::atomic<bool> is_taken{false};
    static inline LostPages *first = nullptr;
    static inline struct sigaction previous;
    static inline const uintptr_t page = sysconf(_SC_PAGESIZE);

    static void install() {
        struct sigaction ours = {}, found;
        ours.sa_sigaction = on_signal, ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
        sigaction(SIGBUS, &ours, &found);
        if (found.sa_sigaction != on_signal) previous = found;
    }

    static void uninstall() {
        struct sigaction found;
        sigaction(SIGBUS, &previous, &found);
        if (found.sa_sigaction != on_signal) sigaction(SIGBUS, &found, nullptr);  // the program's, set meanwhile
    }

    static bool zeroed(uintptr_t address) {
        const Lock lock;
        bool is_mended = false;
        for (LostPages *step = first; step; step = step->next) {
            for (const auto &[name, tensor] : step->model->tensors_by_name) {
                const uintptr_t start = reinterpret_cast<uintptr_t>(tensor->data), end = start + ggml_nbytes(tensor);
                if (address < start || address >= end) continue;
                const uintptr_t from = address / page * page;
                step->is_harmed = true;
                is_mended = mmap(reinterpret_cast<void *>(from), end - from, PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANON, -1, 0) != MAP_FAILED;
            }
        }
        return is_mended;
    }

    static void on_signal(int number, siginfo_t *info, void *context) {
        const bool is_fault = info->si_code == BUS_ADRERR || info->si_code == BUS_ADRALN || info->si_code == BUS_OBJERR;
        if (is_fault && zeroed(reinterpret_cast<uintptr_t>(info->si_addr))) return;
        if (previous.sa_flags & SA_SIGINFO) return previous.sa_sigaction(number, info, context);
        if (previous.sa_handler != SIG_DFL && previous.sa_handler != SIG_IGN) return previous.sa_handler(number);
        signal(number, SIG_DFL);
        raise(number);
    }
};

LostPages::LostPages(const llama_model *model) : model(model) {
    const Rescue::Lock lock;
    if (!Rescue::first) Rescue::install();
    next = Rescue::first, Rescue::first = this;
}

LostPages::~LostPages() {
    const Rescue::Lock lock;
    LostPages **link = &Rescue::first;
    while (*link != this) link = &(*link)->next;
    *link = next;
    if (!Rescue::first) Rescue::uninstall();
}

void LostPages::forget_other_threads() {
    if (Rescue::first) Rescue::uninstall();
    Rescue::first = nullptr, Rescue::is_taken = false;
}

#endif
