int32_t shim_fill_candidates(llama_token_data *candidates, const float *logits, int32_t n_logits, float floor);
bool shim_sampler_apply(struct llama_sampler *sampler, llama_token_data_array *candidates);
bool shim_sampler_accept(struct llama_sampler *sampler, const llama_token *tokens, size_t n_tokens);
