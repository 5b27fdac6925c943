#include <stdexcept>

#include "guard.hpp"

extern "C" {
#include "context.h"
}

// ggml calls this after every graph node, which is too often for a Python callback.
static bool should_abort(void *flag) { return *static_cast<volatile bool *>(flag) || shim::is_shutting_down(); }

llama_context *shim_new_context(llama_model *model, llama_context_params params, bool *interrupt) {
    params.abort_callback = should_abort;
    params.abort_callback_data = interrupt;
    return shim::guarded<llama_context *>(nullptr, [&] { return llama_init_from_model(model, params); });
}

int32_t shim_process(llama_context *context, llama_process_type type, llama_batch_ext *batch,
                     const llama_token *tokens, const shim_span *spans, size_t n_spans) {
    return shim::guarded<int32_t>(SHIM_THREW, [&] {
        llama_batch_ext_clear(batch);
        for (const shim_span *span = spans; span < spans + n_spans; span++) {
            for (int32_t i = 0; i < span->n_tokens; i++) {
                const int32_t index = llama_batch_ext_add_token(batch, span->seq_id, *tokens++);
                if (index < 0) {
                    throw std::invalid_argument("llama_batch_ext_add_token failed");
                }
                const llama_pos position = span->position + i;
                llama_batch_ext_set_pos(batch, index, &position);
                llama_batch_ext_set_output_logits(batch, index, i >= span->n_tokens - span->n_outputs);
            }
        }
        return llama_process(context, type, batch);
    });
}

int32_t shim_synchronize(llama_context *context) {
    return shim::guarded<int32_t>(SHIM_THREW, [&] {
        llama_synchronize(context);
        return 0;
    });
}

size_t shim_set_state(llama_context *context, const uint8_t *state, size_t size, llama_seq_id seq_id,
                      llama_state_seq_flags flags) {
    return shim::guarded<size_t>(0, [&] {
        return seq_id < 0 ? llama_state_set_data(context, state, size)
                          : llama_state_seq_set_data_ext(context, state, size, seq_id, flags);
    });
}
