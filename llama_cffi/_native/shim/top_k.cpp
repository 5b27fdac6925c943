#include <memory>
#include <vector>

#include "ggml-backend.h"
#include "guard.hpp"
#include "llama-cpp.h"

extern "C" {
#include "top_k.h"
}

struct shim_top_k {
    llama_context *context;
    int32_t k;
    std::vector<llama_sampler_ptr> chains; // by seq_id
    // Of the graph that was built last, which is the one that runs.
    ggml_tensor *all_logits, *ids, *logits, *probabilities;

    ~shim_top_k() {
        for (size_t seq_id = 0; seq_id < chains.size(); seq_id++) {
            llama_set_sampler(context, seq_id, nullptr);
        }
    }
};

// llama.cpp skips its copy of the logits only if every sequence has a sampler. One of those adds
// the nodes for all rows, and the others add none.
static void add_nodes(llama_sampler *sampler, ggml_context *ctx, ggml_cgraph *graph, llama_sampler_data *data) {
    ggml_tensor *source = data->logits->view_src ? data->logits->view_src : data->logits;
    data->logits = nullptr;
    auto *top_k = static_cast<shim_top_k *>(sampler->ctx);
    if (!top_k) {
        return;
    }
    top_k->all_logits = source = source->op == GGML_OP_PAD ? source->src[0] : source;
    top_k->ids = ggml_top_k(ctx, source, top_k->k);
    const auto gather = [&](ggml_tensor *rows) {
        return ggml_get_rows(ctx, ggml_reshape_3d(ctx, rows, 1, rows->ne[0], rows->ne[1]), top_k->ids);
    };
    top_k->logits = gather(source);
    top_k->probabilities = gather(ggml_soft_max(ctx, source));
    for (ggml_tensor *output : {top_k->ids, top_k->logits, top_k->probabilities}) {
        ggml_set_output(output);
        ggml_build_forward_expand(graph, output);
    }
}

static llama_sampler_i interface = [] {
    llama_sampler_i functions = {};
    functions.name = [](const llama_sampler *) { return "batched-top-k"; };
    functions.apply = [](llama_sampler *, llama_token_data_array *) {};
    functions.backend_init = [](llama_sampler *, ggml_backend_buffer_type_t, uint32_t) { return true; };
    functions.backend_apply = add_nodes;
    return functions;
}();

shim_top_k *shim_attach_top_k(llama_context *context, int32_t k) {
    return shim::guarded<shim_top_k *>(nullptr, [&]() -> shim_top_k * {
        std::unique_ptr<shim_top_k> top_k(new shim_top_k{context, k, {}, nullptr, nullptr, nullptr, nullptr});
        for (uint32_t seq_id = 0; seq_id < llama_n_seq_max(context); seq_id++) {
            llama_sampler *chain = llama_sampler_chain_init(llama_sampler_chain_default_params());
            top_k->chains.emplace_back(chain);
            llama_sampler_chain_add(chain, llama_sampler_init(&interface, seq_id ? nullptr : top_k.get()));
            if (!llama_set_sampler(context, seq_id, chain)) {
                return nullptr;
            }
        }
        return top_k.release();
    });
}

void shim_detach_top_k(shim_top_k *top_k) { delete top_k; }

bool shim_read_top_k(shim_top_k *top_k, int64_t row_count, int32_t *ids, float *logits, float *probabilities) {
    return shim::guarded(false, [&] {
        if (top_k->ids->ne[1] != row_count) {
            return false;
        }
        ggml_backend_tensor_get(top_k->ids, ids, 0, ggml_nbytes(top_k->ids));
        ggml_backend_tensor_get(top_k->logits, logits, 0, ggml_nbytes(top_k->logits));
        ggml_backend_tensor_get(top_k->probabilities, probabilities, 0, ggml_nbytes(top_k->probabilities));
        return true;
    });
}

bool shim_read_logits(shim_top_k *top_k, int64_t row, float *logits, size_t count) {
    return shim::guarded(false, [&] {
        ggml_backend_tensor_get(top_k->all_logits, logits, row * top_k->all_logits->nb[1], count * sizeof(float));
        return true;
    });
}
