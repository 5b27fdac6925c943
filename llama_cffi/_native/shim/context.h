// Consecutive tokens of one sequence in a batch. The last `n_outputs` of them produce outputs.
struct shim_span {
    int32_t seq_id;
    int32_t position;
    int32_t n_tokens;
    int32_t n_outputs;
};

enum { SHIM_THREW = -100 };

// Creates a context whose graph computation aborts while `*interrupt` is true.
struct llama_context *shim_new_context(struct llama_model *model, struct llama_context_params params, bool *interrupt);

// Fills the batch and submits it; a GPU then runs it asynchronously. Returns llama_process's status, or SHIM_THREW.
int32_t shim_process(struct llama_context *context, enum llama_process_type type, struct llama_batch_ext *batch,
                     const llama_token *tokens, const struct shim_span *spans, size_t n_spans);

// Waits for the submitted batch. Returns 0, or SHIM_THREW.
int32_t shim_synchronize(struct llama_context *context);

// Imports the state of `seq_id`, or of all sequences if it is negative. Returns the number of
// bytes read, or 0 on failure.
size_t shim_set_state(struct llama_context *context, const uint8_t *state, size_t size, llama_seq_id seq_id,
                      llama_state_seq_flags flags);
