// The threads that compute a graph.
//
// ggml's threads meet at a barrier after every node, so one that has lost its CPU stalls them all.
// Here the caller leads: it deals out a job's tasks, and whoever is running takes them. A helper that
// is away is not missed, unless it left in the middle of a task.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "ggml.h"

namespace pyllama {

class Crew {
  public:
    explicit Crew(const ggml_threadpool_params &params);
    ~Crew();

    int size() const { return int(helpers.size()) + 1; }
    int threads() const { return working; }

    // Makes the caller the leader of that many threads.
    void begin(int threads);

    // Sends the helpers to sleep, when they would poll for the next graph.
    void rest() { is_resting = true; }

    // Names the weights that a coming job will share out. Helpers with nothing to do start to fetch them.
    void foresee(const void *weights, size_t bytes) {
        foreseen_bytes.store(bytes, std::memory_order_relaxed), foreseen.store(reinterpret_cast<uintptr_t>(weights), std::memory_order_release);
    }

    // Calls `work(task, thread)` once for each task. A thread starts on a run of consecutive ones.
    template <class Work>
    void run(int64_t tasks, const Work &work) {
        if (tasks > 1 && working > 1) {
            deal(tasks, &work, [](const void *given, int64_t task, int thread) { (*static_cast<const Work *>(given))(task, thread); });
        } else {
            for (int64_t task = 0; task < tasks; ++task) work(task, 0);
        }
    }

  private:
    using Call = void (*)(const void *work, int64_t task, int thread);

    struct alignas(128) Seat {
        std::atomic<uint64_t> share{0};  // the end of its tasks in the high half, and the next in the low
        std::atomic<bool> is_asleep{false};
        std::mutex mutex;
        std::condition_variable bell;

        template <class Ready>
        void sleep_until(Ready ready);
        void wake();
    };

    void deal(int64_t tasks, const void *work, Call call);
    void take_tasks(int thread);
    void help(int thread);

    const ggml_threadpool_params params;
    const std::unique_ptr<Seat[]> seats;
    std::vector<std::thread> helpers;
    std::atomic<int> working{1};
    std::atomic<bool> is_resting{true}, is_closing{false};

    // The job's number in the high half, and how many threads it calls in the low. Each of those looks for
    // tasks at least once, even if its own were taken: ggml's parts may wait for each other.
    alignas(128) std::atomic<uint64_t> summons{0};
    const void *job = nullptr;
    Call job_call = nullptr;
    std::atomic<uintptr_t> foreseen{0};  // a number, since it may outlive its model
    std::atomic<size_t> foreseen_bytes{0};
    alignas(128) std::atomic<int64_t> unfinished{0};
};

}  // namespace pyllama
