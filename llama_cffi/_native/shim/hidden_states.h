// How a draft network takes a row of hidden states.
enum shim_row_role {
    SHIM_ROW_STATE,     // with a token, as its state (MTP)
    SHIM_ROW_EMBEDDING, // with a token, as its embedding (EAGLE-3's decoder)
    SHIM_ROW_ALONE,     // instead of a token (EAGLE-3's encoder, DFlash)
};

// Processes one span whose entries each have a row of `width` floats. Returns as shim_process.
int32_t shim_process_hidden_states(struct llama_context *context, enum llama_process_type type,
                                   struct llama_batch_ext *batch, const llama_token *tokens, const float *rows,
                                   size_t width, enum shim_row_role role, int32_t seq_id, llama_pos position,
                                   int32_t n_tokens, int32_t n_outputs);
