#include <stdexcept>

#include "guard.hpp"

extern "C" {
#include "context.h"
#include "hidden_states.h"
}

int32_t shim_process_hidden_states(llama_context *context, llama_process_type type, llama_batch_ext *batch,
                                   const llama_token *tokens, const float *rows, size_t width, shim_row_role role,
                                   int32_t seq_id, llama_pos position, int32_t n_tokens, int32_t n_outputs) {
    const auto set_row = role == SHIM_ROW_STATE ? llama_batch_ext_set_embd_state : llama_batch_ext_set_embd_token;
    return shim::guarded<int32_t>(SHIM_THREW, [&] {
        llama_batch_ext_clear(batch);
        for (int32_t i = 0; i < n_tokens; i++, position++, rows += width) {
            const int32_t index = role == SHIM_ROW_ALONE ? llama_batch_ext_add(batch, seq_id)
                                                         : llama_batch_ext_add_token(batch, seq_id, tokens[i]);
            if (index < 0 || !set_row(batch, index, {rows, 1, width})) {
                throw std::invalid_argument("cannot add a token or its hidden state to the batch");
            }
            const llama_pos positions[] = {position, position, position, 0}; // M-RoPE reads all four
            llama_batch_ext_set_pos(batch, index, positions);
            llama_batch_ext_set_output_logits(batch, index, i >= n_tokens - n_outputs);
        }
        const int32_t status = llama_process(context, type, batch);
        llama_synchronize(context);
        return status;
    });
}
