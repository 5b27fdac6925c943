// The shim's .h files contain only plain declarations, because cffi parses them too.
// A call that fails logs the cause at error level.

void shim_init(ggml_log_callback log);
// Sets whether llama.cpp's debug messages on this thread are dropped before they reach `log`.
void shim_drop_debug_log(bool drop);
// Aborts running batches, makes every later guarded call fail, and stops calling `log`.
void shim_begin_shutdown(void);
// Returns the number of threads that are inside a guarded call.
int shim_count_running_calls(void);
// Discards the calls of the other threads, which do not exist in a forked child.
void shim_reset_after_fork(void);
struct llama_model *shim_load_model(const char *path, struct llama_model_params params);
struct llama_model *shim_load_shards(const char **paths, size_t count, struct llama_model_params params);
struct llama_model *shim_load_stream(FILE *stream, struct llama_model_params params);
struct llama_adapter_lora *shim_load_lora(struct llama_model *model, const char *path);
// `progress` is called before each tensor, and cancels the call by returning false.
bool shim_quantize(const char *input, const char *output, const llama_model_quantize_params *params,
                   llama_progress_callback progress, void *user_data);
