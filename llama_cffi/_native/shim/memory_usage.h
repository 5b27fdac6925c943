// The bytes that a model and a context allocate in one buffer type.
struct shim_memory_usage {
    const char *buffer_type;
    ggml_backend_dev_t device; // NULL for host memory
    size_t weight_bytes;
    size_t kv_cache_bytes;
    size_t compute_bytes;
};

// Writes up to `capacity` entries to `usages`. Returns the number of entries, or 0 on failure.
size_t shim_get_memory_usage(struct llama_context *context, struct shim_memory_usage *usages, size_t capacity);
