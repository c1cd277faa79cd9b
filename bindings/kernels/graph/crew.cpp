#include "crew.h"

#include <algorithm>
#include <chrono>
#include <system_error>

#include "stock.h"

namespace pyllama {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

constexpr microseconds kHelperSpins{40};    // as long as the small nodes between two jobs take
constexpr microseconds kHelperPolls{3000};  // as long as the gap between two steps
constexpr microseconds kLeaderSpins{150};   // then it frees its CPU, perhaps for the helper that it awaits
constexpr size_t kForeseenBytes = 256 << 10;  // which any L2 holds

template <class Ready, class Pause>
bool poll(microseconds patience, Ready ready, Pause pause) {
    if (ready()) return true;
    for (const auto deadline = Clock::now() + patience; Clock::now() < deadline;) {
        for (int i = 0; i < 8; ++i) {
            pause();
            if (ready()) return true;
        }
    }
    return false;
}

bool is_open(uint64_t share) { return uint32_t(share) < share >> 32; }

}  // namespace

template <class Ready>
void Crew::Seat::sleep_until(Ready ready) {
    std::unique_lock lock(mutex);
    for (is_asleep = true; !ready(); is_asleep = true) bell.wait(lock);
    is_asleep = false;
}

void Crew::Seat::wake() {
    if (!is_asleep || !is_asleep.exchange(false)) return;
    { std::lock_guard past_its_last_look(mutex); }
    bell.notify_one();
}

Crew::Crew(const ggml_threadpool_params &params) : params(params), seats(new Seat[std::max(params.n_threads, 1)]) {
    try {
        for (int thread = 1; thread < params.n_threads; ++thread) helpers.emplace_back(&Crew::help, this, thread);
    } catch (const std::system_error &) {  // the system allows no more: fewer give the same result
    }
}

Crew::~Crew() {
    is_closing = true;
    for (int thread = 1; thread < size(); ++thread) seats[thread].wake();
    for (auto &helper : helpers) helper.join();
}

void Crew::begin(int threads) {
    working = std::min(threads, size());
    if (is_resting.exchange(false)) stock_place_thread(&params, 0);
}

void Crew::deal(int64_t tasks, const void *work, Call call) {
    job = work, job_call = call;
    unfinished.store(tasks, std::memory_order_relaxed);
    const int takers = int(std::min<int64_t>(working, tasks));
    for (int thread = 0; thread < takers; ++thread) {
        const uint64_t first = tasks * thread / takers, end = tasks * (thread + 1) / takers;
        seats[thread].share.store(end << 32 | first, std::memory_order_release);
    }
    summons = ((summons >> 32) + 1) << 32 | takers;
    for (int thread = 1; thread < takers; ++thread) seats[thread].wake();

    take_tasks(0);
    const auto is_done = [&] { return unfinished == 0; };
    if (!poll(kLeaderSpins, is_done, stock_relax)) seats[0].sleep_until(is_done);
}

// Its own, and then the others'. The job cannot end, or change, while `done` is unreported.
void Crew::take_tasks(int thread) {
    int64_t done = 0;
    for (int i = 0, count = working; i < count; ++i) {
        Seat &seat = seats[(thread + i) % count];
        // Taking waits for the thread's writes to land, so it takes a third of what is left.
        for (uint64_t share = seat.share; is_open(share);) {
            const uint32_t first = uint32_t(share), taken = std::max<uint32_t>((uint32_t(share >> 32) - first) / 3, 1);
            if (!seat.share.compare_exchange_weak(share, share + taken)) continue;
            for (uint32_t task = first; task < first + taken; ++task) job_call(job, task, thread);
            done += taken, share = seat.share;
        }
    }
    if (done && (unfinished -= done) == 0 && thread) seats[0].wake();
}

void Crew::help(int thread) {
    stock_place_thread(&params, thread);
    stock_enter_numa_node(thread);
    Seat &seat = seats[thread];
    uint64_t answered = 0;
    const auto is_called = [&] {
        const uint64_t latest = summons;
        return (latest != answered && thread < int32_t(latest)) || is_closing;
    };
    const auto has_news = [&] { return is_called() || is_resting; };
    uintptr_t weights = 0, at = 0, end = 0;
    const auto fetch_or_relax = [&] {
        if (const uintptr_t latest = foreseen.load(std::memory_order_acquire); latest != weights) {
            const size_t share = foreseen_bytes / working;
            weights = latest, at = weights + thread * share, end = at + std::min(share, kForeseenBytes);
        }
        for (int line = 0; line < 4 && at < end; ++line, at += 64) __builtin_prefetch(reinterpret_cast<const void *>(at), 0, 2);
        stock_relax();
    };
    while (!is_closing) {
        // Between tasks is the time to give way to another program: nobody waits for this thread.
        if (!poll(kHelperSpins, has_news, fetch_or_relax) && params.poll) poll(kHelperPolls, has_news, std::this_thread::yield);
        if (!is_called()) seat.sleep_until(is_called);
        answered = summons;
        take_tasks(thread);
    }
}

}  // namespace pyllama
