#include "../src/llama-ext.h"
#include "guard.hpp"

extern "C" {
#include "memory_usage.h"
}

size_t shim_get_memory_usage(llama_context *context, shim_memory_usage *usages, size_t capacity) {
    return shim::guarded<size_t>(0, [&] {
        size_t count = 0;
        for (const auto &[buffer_type, bytes] : llama_get_memory_breakdown(context)) {
            if (count < capacity) {
                ggml_backend_dev_t device = ggml_backend_buft_get_device(buffer_type);
                const bool is_host = ggml_backend_buft_is_host(buffer_type) || !device ||
                                     ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU;
                usages[count++] = {ggml_backend_buft_name(buffer_type), is_host ? nullptr : device, bytes.model,
                                   bytes.context, bytes.compute};
            }
        }
        return count;
    });
}
