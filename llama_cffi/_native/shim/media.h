// Guarded wrappers of libmtmd functions. If the function throws or fails an assertion, they return
// NULL or a nonzero status.

mtmd_context *shim_load_projector(const char *path, const struct llama_model *model, struct mtmd_context_params params);

// Builds the projector's graphs, without its weights or a model. Returns its default
// image_max_tokens if images are resizable and use non-causal attention, and otherwise 0.
int32_t shim_lay_out_projector(const char *path);

mtmd_bitmap *shim_image_bitmap(uint32_t width, uint32_t height, const unsigned char *rgb);

int32_t shim_media_meta(const unsigned char *file, size_t size, struct mtmd_helper_media_meta *meta);

mtmd_bitmap *shim_audio_bitmap(const mtmd_context *projector, const unsigned char *file, size_t size);

// Returns the chunks of one bitmap, including the model's begin and end markers.
mtmd_input_chunks *shim_tokenize_media(const mtmd_context *projector, const mtmd_bitmap *bitmap);

int32_t shim_encode_media(mtmd_context *projector, const mtmd_input_chunk *chunk);

// Returns llama_process's status, or SHIM_THREW.
int32_t shim_process_media(mtmd_context *projector, struct llama_context *context, const mtmd_input_chunk *chunk,
                           float *embeddings, llama_seq_id seq_id, llama_pos position, int32_t batch_size);
