#include "logits.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace {

constexpr size_t kBlock = 64;

bool better(const llama_token_data &a, const llama_token_data &b) {
    return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
}

// True for a NaN too.
bool any_above(const float *block, float floor) {
    int found = 0;
    for (size_t i = 0; i < kBlock; ++i) found |= !(block[i] <= floor);
    return found;
}

// e^x for x <= 0, to a relative error of 3e-7: x = n ln 2 + r, and a Taylor series for e^r.
inline float exp_of_negative(float x) {
    x = x > -80.0f ? x : -80.0f;
    const int n = static_cast<int>(x * 1.44269504f - 0.5f);
    const float r = x - n * 0.693147181f;
    const float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    const int bits = (n + 127) << 23;
    float power;
    std::memcpy(&power, &bits, sizeof power);
    return series * power;
}

}  // namespace

std::vector<llama_token_data> largest(Logits logits, size_t count) {
    std::vector<llama_token_data> heap;  // the worst is on top
    float floor = -INFINITY;
    for (size_t start = 0; start < logits.size; start += kBlock) {
        const size_t stop = std::min(start + kBlock, logits.size);
        if (stop - start == kBlock && !any_above(logits.values + start, floor)) continue;
        for (size_t id = start; id < stop; ++id) {
            const float logit = logits.values[id];
            if (logit <= floor) continue;
            if (std::isnan(logit)) throw std::domain_error("the logits hold a NaN");
            if (heap.size() == count) {
                std::pop_heap(heap.begin(), heap.end(), better);
                heap.pop_back();
            }
            heap.push_back({static_cast<llama_token>(id), logit, 0});
            std::push_heap(heap.begin(), heap.end(), better);
            if (heap.size() == count) floor = heap.front().logit;
        }
    }
    std::sort_heap(heap.begin(), heap.end(), better);
    return heap;
}

float log_sum_exp(Logits logits, float maximum) {
    double sum = 0;
    size_t start = 0;
    for (; start + kBlock <= logits.size; start += kBlock) {
        // One sum a lane, since the compiler may not reorder a single one.
        float lanes[8] = {};
        float terms[kBlock];
        for (size_t i = 0; i < kBlock; ++i) terms[i] = exp_of_negative(logits.values[start + i] - maximum);
        for (size_t i = 0; i < kBlock; i += 8) {
            for (size_t lane = 0; lane < 8; ++lane) lanes[lane] += terms[i + lane];
        }
        sum += ((lanes[0] + lanes[1]) + (lanes[2] + lanes[3])) + ((lanes[4] + lanes[5]) + (lanes[6] + lanes[7]));
    }
    for (; start < logits.size; ++start) sum += exp_of_negative(logits.values[start] - maximum);
    return maximum + static_cast<float>(std::log(sum));
}
