// Backend samplers that reduce a batch's logits to the top k of each row, in place of copying them.
struct shim_top_k;

// Attaches a sampler to every seq_id of `context`. Returns NULL if llama.cpp refuses them.
struct shim_top_k *shim_attach_top_k(struct llama_context *context, int32_t k);

// Detaches and frees the samplers. Their context must still exist.
void shim_detach_top_k(struct shim_top_k *top_k);

// Copies k unsorted ids, logits and probabilities for each row of the last micro-batch. Returns
// false if that does not have `row_count` rows.
bool shim_read_top_k(struct shim_top_k *top_k, int64_t row_count, int32_t *ids, float *logits, float *probabilities);

// Copies the first `count` logits of one row of the last micro-batch.
bool shim_read_logits(struct shim_top_k *top_k, int64_t row, float *logits, size_t count);
