#include "guard.hpp"
#include "mtmd-helper.h"

extern "C" {
#include "context.h"
#include "media.h"
}

mtmd_context *shim_load_projector(const char *path, const llama_model *model, mtmd_context_params params) {
    return shim::guarded<mtmd_context *>(nullptr, [&] { return mtmd_init_from_file(path, model, params); });
}

int32_t shim_lay_out_projector(const char *path) {
    mtmd_context_params params = mtmd_context_params_default();
    params.use_gpu = false;
    return shim::guarded<int32_t>(0, [&] {
        const mtmd_memory_usage usage = mtmd_get_memory_usage(path, params);
        return usage.use_non_causal && usage.image_max_tokens > 0 ? usage.image_max_tokens : 0;
    });
}

mtmd_bitmap *shim_image_bitmap(uint32_t width, uint32_t height, const unsigned char *rgb) {
    return shim::guarded<mtmd_bitmap *>(nullptr, [&] { return mtmd_bitmap_init(width, height, rgb); });
}

int32_t shim_media_meta(const unsigned char *file, size_t size, mtmd_helper_media_meta *meta) {
    return shim::guarded<int32_t>(
        SHIM_THREW, [&] { return mtmd_helper_get_media_meta(file, size, mtmd_helper_init_opt_default(), meta); });
}

mtmd_bitmap *shim_audio_bitmap(const mtmd_context *projector, const unsigned char *file, size_t size) {
    return shim::guarded<mtmd_bitmap *>(nullptr, [&] {
        return mtmd_helper_bitmap_init_from_buf(projector, file, size, false, mtmd_helper_init_opt_default()).bitmap;
    });
}

mtmd_input_chunks *shim_tokenize_media(const mtmd_context *projector, const mtmd_bitmap *bitmap) {
    return shim::guarded<mtmd_input_chunks *>(nullptr, [&] {
        mtmd::input_chunks_ptr chunks(mtmd_input_chunks_init());
        const mtmd_input_part part{nullptr, bitmap};
        const mtmd_input_part *parts[] = {&part};
        return mtmd_tokenize_from_parts(projector, chunks.get(), parts, 1, false) == 0 ? chunks.release() : nullptr;
    });
}

int32_t shim_encode_media(mtmd_context *projector, const mtmd_input_chunk *chunk) {
    return shim::guarded<int32_t>(SHIM_THREW, [&] { return mtmd_encode_chunk(projector, chunk); });
}

int32_t shim_process_media(mtmd_context *projector, llama_context *context, const mtmd_input_chunk *chunk,
                           float *embeddings, llama_seq_id seq_id, llama_pos position, int32_t batch_size) {
    return shim::guarded<int32_t>(SHIM_THREW, [&] {
        llama_pos end;
        const int32_t status = mtmd_helper_decode_image_chunk(projector, context, chunk, embeddings, position, seq_id,
                                                              batch_size, &end, nullptr, nullptr);
        llama_synchronize(context);
        return status;
    });
}
