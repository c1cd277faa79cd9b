// Does in a process of its own what might abort or hang: `pyllama-child LIBRARY_FOLDER JOB ARGUMENTS...`.
// It is not Python, so that it starts in milliseconds, and in frozen and embedding programs too.
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "llama.h"
#include "trials.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#include <sys/resource.h>
#include <unistd.h>
#endif

namespace {

int refuse(const std::string &reason) {
    std::fprintf(stderr, "%s\n", reason.c_str());
    return kRefused;
}

void log_problems(ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
}

// The plugin comes first, and then the libraries that it needs.
ggml_backend_reg_t open_plugin(const Arguments &files) {
    for (size_t i = 1; i < files.size(); ++i) {
#ifdef _WIN32
        LoadLibraryA(files[i].c_str());
#else
        dlopen(files[i].c_str(), RTLD_NOW);
#endif
    }
    return ggml_backend_load(files.at(0).c_str());
}

bool adds_correctly(ggml_backend_dev_t device) {
    ggml_backend_t backend = ggml_backend_dev_init(device, nullptr);
    if (!backend) return false;
    ggml_context *tensors = ggml_init({2 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true});
    ggml_tensor *term = ggml_new_tensor_1d(tensors, GGML_TYPE_F32, 1);
    ggml_tensor *sum = ggml_add(tensors, term, term);
    ggml_cgraph *graph = ggml_new_graph(tensors);
    ggml_build_forward_expand(graph, sum);
    if (!ggml_backend_alloc_ctx_tensors(tensors, backend)) return false;
    float value = 21;
    ggml_backend_tensor_set(term, &value, 0, sizeof value);
    if (ggml_backend_graph_compute(backend, graph) != GGML_STATUS_SUCCESS) return false;
    ggml_backend_tensor_get(sum, &value, 0, sizeof value);
    return value == 42;
}

int try_devices(ggml_backend_reg_t plugin) {
    if (!ggml_backend_reg_dev_count(plugin)) return refuse("it found no device");
    for (size_t i = 0; i < ggml_backend_reg_dev_count(plugin); ++i) {
        ggml_backend_dev_t device = ggml_backend_reg_dev_get(plugin, i);
        if (!adds_correctly(device)) return refuse(ggml_backend_dev_name(device) + std::string(" cannot compute"));
    }
    return 0;
}

// PLUGIN [LIBRARY...]
int try_plugin(const Arguments &files) {
    ggml_backend_reg_t plugin = open_plugin(files);
    if (!plugin) return refuse("it did not load");
    const bool is_remote = ggml_backend_reg_get_proc_address(plugin, "ggml_backend_rpc_add_server");
    return is_remote ? 0 : try_devices(plugin);
}

// PLUGIN HOST:PORT. Its last line is the number of devices there.
int try_server(const Arguments &arguments) {
    ggml_backend_reg_t plugin = open_plugin({arguments.at(0)});
    if (!plugin) return refuse("the plugin did not load");
    void *add = ggml_backend_reg_get_proc_address(plugin, "ggml_backend_rpc_add_server");
    ggml_backend_reg_t server = reinterpret_cast<ggml_backend_reg_t (*)(const char *)>(add)(arguments.at(1).c_str());
    if (!server) return refuse("it cannot be reached");
    std::fprintf(stderr, "%zu\n", ggml_backend_reg_dev_count(server));
    return 0;
}

// SOURCE TARGET FILE_TYPE THREADS REQUANTIZE
int quantize(const Arguments &arguments) {
    llama_model_quantize_params params = llama_model_quantize_default_params();
    params.ftype = llama_ftype(std::stoi(arguments.at(2)));
    params.nthread = std::stoi(arguments.at(3));
    params.allow_requantize = std::stoi(arguments.at(4));
    params.max_buf_size = 64 << 20;
    // A classifier's head is tiny, and its error goes straight into the scores.
    const llama_model_tensor_override overrides[] = {{"^cls\\.", GGML_TYPE_F32}, {nullptr, GGML_TYPE_COUNT}};
    params.tt_overrides = overrides;
    llama_log_set(nullptr, nullptr);  // its progress is in its log
    return llama_model_quantize(arguments.at(0).c_str(), arguments.at(1).c_str(), &params) ? kRefused : 0;
}

int run(const Arguments &arguments) {
    static const std::map<std::string, int (*)(const Arguments &)> jobs = {
        {"plugin", try_plugin}, {"server", try_server}, {"quantize", quantize},
        {"model", try_model}, {"vocabulary", try_vocabulary}, {"projector", try_projector}, {"media", try_media},
        {"head", try_head}, {"speech", try_speech}};
    if (arguments.size() < 4 || !jobs.count(arguments[2])) return refuse("only pyllama runs this program");
#ifndef _WIN32
    const rlimit no_core_file{0, 0};
    setrlimit(RLIMIT_CORE, &no_core_file);
#endif
    // The parent holds the other end, and so this process ends even if the parent is killed.
    std::thread([] {
#ifdef _WIN32
        std::cin.get();
#else
        for (char byte; read(STDIN_FILENO, &byte, 1) > 0;) {}
#endif
        std::_Exit(kRefused);
    }).detach();
    llama_log_set(log_problems, nullptr);
    ggml_backend_load_all_from_path(arguments[1].c_str());
    if (!ggml_backend_reg_count()) return refuse("no CPU plugin runs here");
    llama_backend_init();
    return jobs.at(arguments[2])({arguments.begin() + 3, arguments.end()});
}

}  // namespace

// It exits at once, since a driver's own exit handlers may crash.
#ifdef _WIN32
int wmain(int count, wchar_t **wide) {
    Arguments arguments;
    for (int i = 0; i < count; ++i) {
        char utf8[4 * 32768];
        WideCharToMultiByte(CP_UTF8, 0, wide[i], -1, utf8, sizeof utf8, nullptr, nullptr);
        arguments.emplace_back(utf8);
    }
    std::_Exit(run(arguments));
}
#else
int main(int count, char **arguments) { std::_Exit(run({arguments, arguments + count})); }
#endif
