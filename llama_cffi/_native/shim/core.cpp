#include <atomic>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <string>

#include "guard.hpp"
#include "mtmd-helper.h"

extern "C" {
#include "core.h"
}

static ggml_log_callback log_callback;
static std::atomic<bool> shutting_down;
static std::atomic<int> running_call_count;
static thread_local int scope_depth = 0;
static thread_local bool drop_debug_lines = false;

// A thread that calls into Python during interpreter finalization hangs or crashes.
static void forward_log(ggml_log_level level, const char *text, void *) {
    if (!shutting_down) {
        log_callback(level, text, nullptr);
    }
}

void shim::log_error(const char *message) {
    forward_log(GGML_LOG_LEVEL_ERROR, (std::string(message) + "\n").c_str(), nullptr);
}

bool shim::is_shutting_down() { return shutting_down; }

static void leave_scope() { running_call_count -= --scope_depth == 0; }

shim::call_scope::call_scope() {
    // Count first, so that the exiting thread either sees this call or this call sees the flag.
    running_call_count += scope_depth++ == 0;
    if (shutting_down) {
        leave_scope();
        throw std::runtime_error("the interpreter is exiting");
    }
}

shim::call_scope::~call_scope() { leave_scope(); }

void shim_begin_shutdown() { shutting_down = true; }

int shim_count_running_calls() { return running_call_count; }

void shim_reset_after_fork() { running_call_count = scope_depth > 0; }

static void on_failed_assert(const char *message) {
    // Throwing out of a CPU kernel would leave the other threads waiting at their barrier forever.
    if (scope_depth > 0 && !strstr(message, "ggml-cpu")) {
        throw std::runtime_error(message);
    }
    fprintf(stderr, "%s\n", message);
}

static thread_local struct {
    llama_progress_callback progress;
    void *user_data;
} quantize_callback;

// llama_model_quantize has no progress callback, but logs "[3/272] name" before each tensor.
static void on_llama_log(ggml_log_level level, const char *text, void *) {
    int tensor_number, tensor_count;
    if (quantize_callback.progress && sscanf(text, "[%d/%d]", &tensor_number, &tensor_count) == 2 &&
        !quantize_callback.progress(float(tensor_number - 1) / tensor_count, quantize_callback.user_data)) {
        throw std::runtime_error("cancelled");
    }
    static thread_local bool in_debug_line;
    in_debug_line = level == GGML_LOG_LEVEL_CONT ? in_debug_line : level == GGML_LOG_LEVEL_DEBUG;
    if (!(in_debug_line && drop_debug_lines)) {
        forward_log(level, text, nullptr);
    }
}

void shim_drop_debug_log(bool drop) { drop_debug_lines = drop; }

void shim_init(ggml_log_callback log) {
    log_callback = log;
    llama_log_set(on_llama_log, nullptr);
    mtmd_helper_log_set(forward_log, nullptr);
    ggml_set_abort_callback(on_failed_assert);
}

llama_model *shim_load_model(const char *path, llama_model_params params) {
    return shim::guarded<llama_model *>(nullptr, [&] { return llama_model_load_from_file(path, params); });
}

llama_model *shim_load_shards(const char **paths, size_t count, llama_model_params params) {
    return shim::guarded<llama_model *>(nullptr, [&] { return llama_model_load_from_splits(paths, count, params); });
}

llama_model *shim_load_stream(FILE *stream, llama_model_params params) {
    return shim::guarded<llama_model *>(nullptr, [&] { return llama_model_load_from_file_ptr(stream, params); });
}

bool shim_quantize(const char *input, const char *output, const llama_model_quantize_params *params,
                   llama_progress_callback progress, void *user_data) {
    quantize_callback = {progress, user_data};
    bool succeeded = shim::guarded(false, [&] { return llama_model_quantize(input, output, params) == 0; });
    quantize_callback = {};
    return succeeded;
}

llama_adapter_lora *shim_load_lora(llama_model *model, const char *path) {
    return shim::guarded<llama_adapter_lora *>(nullptr, [&] { return llama_adapter_lora_init(model, path); });
}
