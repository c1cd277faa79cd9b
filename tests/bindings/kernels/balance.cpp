// The sizes of the tasks that the kernels' own planning gives, for test_balance.py.
#include "graph/groups.cpp"
#include "graph/strands.cpp"
#include "graph/units.cpp"

using namespace pyllama;

extern "C" int product_tasks(ggml_tensor *op, int threads, int row_step, double *costs) {
    Groups groups;
    groups.read(op);
    const int64_t count = groups.cut(row_step, 6, 264, kTasksEach * threads);
    for (int64_t i = 0; i < count; ++i) costs[i] = double(groups.tile(i).end_row - groups.tile(i).first_row) * groups.tile(i).count;
    return int(count);
}

extern "C" int attention_tasks(ggml_tensor *op, int threads, int, double *costs) {
    const Strands strands(op);
    Units units;
    units.plan(op, strands, kTasksEach * threads);
    int count = 0;
    for (const Unit &unit : units.whole) costs[count++] = double(unit.cost());
    for (const Unit &unit : units.split) count = int(std::fill_n(costs + count, unit.chunks(), double(unit.cost()) / unit.chunks()) - costs);
    return count;
}
