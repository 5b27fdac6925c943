// Processes complete sequences from input embeddings, one row per position. Returns as shim_process.
int32_t shim_process_rows(struct llama_context *context, const float *rows, size_t width, const int32_t *lengths,
                          int32_t n_sequences);
