#include "guard.hpp"

extern "C" {
#include "sampler.h"
}

// Copies the logits that are not below `floor`, including NaN, and returns their count.
int32_t shim_fill_candidates(llama_token_data *candidates, const float *logits, int32_t n_logits, float floor) {
    int32_t count = 0;
    for (llama_token id = 0; id < n_logits; id++) {
        if (!(logits[id] < floor)) {
            candidates[count++] = {id, logits[id], 0.0f};
        }
    }
    return count;
}

bool shim_sampler_apply(llama_sampler *sampler, llama_token_data_array *candidates) {
    return shim::guarded(false, [&] {
        llama_sampler_apply(sampler, candidates);
        return true;
    });
}

bool shim_sampler_accept(llama_sampler *sampler, const llama_token *tokens, size_t n_tokens) {
    return shim::guarded(false, [&] {
        for (size_t i = 0; i < n_tokens; i++) {
            llama_sampler_accept(sampler, tokens[i]);
        }
        return true;
    });
}
