#include <stdexcept>

#include "guard.hpp"
#include "llama-cpp.h"

extern "C" {
#include "context.h"
#include "embeddings.h"
}

int32_t shim_process_rows(llama_context *context, const float *rows, size_t width, const int32_t *lengths,
                          int32_t n_sequences) {
    return shim::guarded<int32_t>(SHIM_THREW, [&] {
        const llama_batch_ext_ptr batch(llama_batch_ext_init(context));
        for (llama_seq_id sequence = 0; sequence < n_sequences; sequence++) {
            for (llama_pos position = 0; position < lengths[sequence]; position++, rows += width) {
                const int32_t index = llama_batch_ext_add_embd(batch.get(), sequence, {rows, 1, width});
                if (index < 0) {
                    throw std::invalid_argument("llama_batch_ext_add_embd failed");
                }
                llama_batch_ext_set_pos(batch.get(), index, &position);
                llama_batch_ext_set_output_embd(batch.get(), index, true);
            }
        }
        const int32_t status = llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch.get());
        llama_synchronize(context);
        return status;
    });
}
