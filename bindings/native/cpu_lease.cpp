#include "cpu_lease.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>

#include "ggml-cpu.h"
#include "module.h"

namespace {

using Clock = std::chrono::steady_clock;
// Changing turns puts one pool to sleep and wakes another, so a context that steps again soon keeps its own.
constexpr auto kSlice = std::chrono::milliseconds(40);
constexpr auto kSoon = std::chrono::milliseconds(1);

struct Seat {
    int threads = 0;
    ggml_threadpool_t pool = nullptr;
    bool is_polling = false;  // for a few milliseconds after a step
};

struct Table {
    std::mutex mutex;
    std::condition_variable changed;
    std::map<const llama_context *, Seat> seats;
    int cpus = 1, busy = 0;
    uint64_t tickets = 0, serving = 0;  // first come, first served
    const llama_context *latest = nullptr;
    int latest_threads = 0;
    Clock::time_point slice_ends, released;

    bool fits(int threads) const { return !busy || busy + threads <= cpus; }

    void queue(std::unique_lock<std::mutex> &lock, const llama_context *context, int threads) {
        const uint64_t ticket = tickets++;
        while (true) {
            changed.wait(lock, [&] { return ticket == serving && fits(threads); });
            const auto due = std::min<Clock::time_point>(slice_ends, released + kSoon);
            if (latest == context || latest_threads + threads <= cpus || Clock::now() >= due) break;
            changed.wait_until(lock, due);
        }
        ++serving;
        latest = context, latest_threads = threads, slice_ends = Clock::now() + kSlice;
        changed.notify_all();
    }
};

Table *table = new Table;  // never freed: daemon threads may outlive static objects

// The CPU plugin does not export ggml_threadpool_pause, but a backend pauses the pool that it gives up.
void pause(ggml_threadpool_t pool) {
    static ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    static ggml_backend_t holder = ggml_backend_dev_init(cpu, nullptr);
    static auto set_pool = reinterpret_cast<void (*)(ggml_backend_t, ggml_threadpool_t)>(
        ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu), "ggml_backend_cpu_set_threadpool"));
    set_pool(holder, pool);
    set_pool(holder, nullptr);
}

void take_seat(Address context, Address pool, int threads, int cpus) {
    std::lock_guard lock(table->mutex);
    table->seats[borrow<llama_context>(context)] = {threads, borrow<ggml_threadpool>(pool)};
    table->cpus = cpus;
}

void leave_seat(Address context) {
    std::lock_guard lock(table->mutex);
    table->seats.erase(borrow<llama_context>(context));
}

}  // namespace

CpuLease::CpuLease(const llama_context *context) : context(context) {
    std::unique_lock lock(table->mutex);
    const auto seat = table->seats.find(context);
    if (seat == table->seats.end()) return;
    taken = seat->second.threads;
    const bool keeps_turn = table->latest == context && Clock::now() < table->slice_ends && table->fits(taken);
    if (!keeps_turn) table->queue(lock, context, taken);
    seat->second.is_polling = false;

    int wanted = table->busy += taken;
    for (auto &[_, other] : table->seats) {
        if (other.is_polling && (wanted += other.threads - 1) > table->cpus) {
            pause(other.pool);
            other.is_polling = false;
        }
    }
}

CpuLease::~CpuLease() {
    if (!taken) return;
    std::lock_guard lock(table->mutex);
    table->busy -= taken;
    table->released = Clock::now();
    table->seats.at(context).is_polling = taken > 1;
    table->changed.notify_all();
}

void bind_cpu_lease(py::module_ &module) {
    module.def("take_seat", take_seat);
    module.def("leave_seat", leave_seat);
    module.def("forget_seats", [] { table = new Table; });
}
