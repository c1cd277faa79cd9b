// A real ggml plugin whose "GPUs" compute on the CPU, in buffers that the engine takes for remote.
// GGML_STAND_IN has a letter for each device: g is a GPU, i an integrated one, and d the first again.
// Or it is "crash" or "hang". GGML_STAND_IN_FREE is each device's free memory.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ggml-backend-impl.h"

const char stamp[] = STAMP;

static struct Gpu {
    struct ggml_backend_device device;
    struct ggml_backend_buffer_type memory;
    char name[16], letter;
} gpus[8];
static size_t count;

static ggml_backend_dev_t cpu(void) { return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU); }
static struct Gpu *gpu(ggml_backend_dev_t device) { return (struct Gpu *)device; }
static const char *name(ggml_backend_dev_t device) { return gpu(device)->name; }
static const char *memory_name(ggml_backend_buffer_type_t type) { return name(type->device); }
static ggml_backend_buffer_type_t memory_type(ggml_backend_dev_t device) { return &gpu(device)->memory; }
static bool owns(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) { return type->device == device; }
static bool supports(ggml_backend_dev_t device, const struct ggml_tensor *operation) { return true; }

static void memory(ggml_backend_dev_t device, size_t *free, size_t *total) {
    const char *bytes = getenv("GGML_STAND_IN_FREE");
    *total = 1ull << 35;
    *free = bytes ? strtoull(bytes, NULL, 10) : *total;
}

static enum ggml_backend_dev_type type(ggml_backend_dev_t device) {
    return gpu(device)->letter == 'i' ? GGML_BACKEND_DEVICE_TYPE_IGPU : GGML_BACKEND_DEVICE_TYPE_GPU;
}

static void properties(ggml_backend_dev_t device, struct ggml_backend_dev_props *out) {
    *out = (struct ggml_backend_dev_props){.name = name(device), .description = "A stand-in", .type = type(device)};
    out->device_id = gpu(device)->letter == 'd' ? gpus[0].name : name(device);
    memory(device, &out->memory_free, &out->memory_total);
}

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
    buffer->buft = type;
    return buffer;
}

static ggml_backend_t start(ggml_backend_dev_t device, const char *parameters) {
    ggml_backend_t backend = ggml_backend_dev_init(cpu(), NULL);
    ggml_backend_set_n_threads_t set_threads =
        ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu()), "ggml_backend_set_n_threads");
    set_threads(backend, 1);
    backend->device = device;
    return backend;
}

static const char *plugin_name(ggml_backend_reg_t plugin) { return "StandIn"; }
static size_t device_count(ggml_backend_reg_t plugin) { return count; }
static ggml_backend_dev_t device_at(ggml_backend_reg_t plugin, size_t i) { return &gpus[i].device; }

ggml_backend_reg_t ggml_backend_init(void) {
    static struct ggml_backend_reg plugin = {GGML_BACKEND_API_VERSION, {plugin_name, device_count, device_at}};
    const char *letters = getenv("GGML_STAND_IN") ? getenv("GGML_STAND_IN") : "g";
    if (!strcmp(letters, "crash")) abort();
    if (!strcmp(letters, "hang")) pause();
    for (count = 0; letters[count]; ++count) {
        struct Gpu *added = &gpus[count];
        added->letter = letters[count];
        snprintf(added->name, sizeof added->name, "GPU%zu", count);
        added->device.reg = &plugin;
        added->device.iface = (struct ggml_backend_device_i){
            .get_name = name, .get_description = name, .get_memory = memory, .get_type = type,
            .get_props = properties, .init_backend = start, .get_buffer_type = memory_type,
            .supports_op = supports, .supports_buft = owns};
        added->memory.device = &added->device;
        added->memory.iface = (struct ggml_backend_buffer_type_i){
            .get_name = memory_name, .alloc_buffer = allocate,
            .get_alignment = ggml_backend_cpu_buffer_type()->iface.get_alignment};
    }
    return &plugin;
}
