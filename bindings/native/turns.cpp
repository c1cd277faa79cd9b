#include "turns.h"

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>

#include "ggml-cpu.h"
#include "module.h"

namespace {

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

Turn::Turn(const llama_context *context) : context(context) {
    std::unique_lock lock(table->mutex);
    const auto seat = table->seats.find(context);
    if (seat == table->seats.end()) return;
    taken = seat->second.threads;
    const uint64_t ticket = table->tickets++;
    table->changed.wait(lock, [&] {
        return ticket == table->serving && (!table->busy || table->busy + taken <= table->cpus);
    });
    ++table->serving;
    table->changed.notify_all();
    seat->second.is_polling = false;

    int wanted = table->busy += taken;
    for (auto &[_, other] : table->seats) {
        if (other.is_polling && (wanted += other.threads - 1) > table->cpus) {
            pause(other.pool);
            other.is_polling = false;
        }
    }
}

Turn::~Turn() {
    if (!taken) return;
    std::lock_guard lock(table->mutex);
    table->busy -= taken;
    table->seats.at(context).is_polling = taken > 1;
    table->changed.notify_all();
}

void bind_turns(py::module_ &module) {
    module.def("take_seat", take_seat);
    module.def("leave_seat", leave_seat);
    module.def("forget_seats", [] { table = new Table; });
}
