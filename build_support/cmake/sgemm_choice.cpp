// A second copy of ggml's matrix multiply, which tuning.cmake compiles with prefetching.
// It is faster for Q8_0, and for small batches on other quantised weights, but slower for floats.

#define llamafile_sgemm sgemm_tuned
#include "llamafile/sgemm.cpp"
#undef llamafile_sgemm

extern "C" decltype(sgemm_tuned) sgemm_plain;

extern "C" bool llamafile_sgemm(const ggml_compute_params *params, int64_t m, int64_t n_tokens, int64_t k,
                                const void *a, int64_t lda, const void *b, int64_t ldb, void *c, int64_t ldc,
                                int a_type, int b_type, int c_type) {
#ifdef __AVX512F__
    // For a single token, ggml distributes rows in small chunks, which defeats prefetching. Many
    // threads saturate memory bandwidth anyway, and need the chunks for load balancing.
    const bool q8_0 = a_type == GGML_TYPE_Q8_0 && b_type == GGML_TYPE_Q8_0 && c_type == GGML_TYPE_F32;
    if (q8_0 && n_tokens == 1 && params->nth <= 4) {
        tinyBLAS_Q0_AVX<block_q8_0, block_q8_0, float>(
            k, static_cast<const block_q8_0 *>(a), lda, static_cast<const block_q8_0 *>(b), ldb,
            static_cast<float *>(c), ldc, params->ith, params->nth).matmul(m, n_tokens);
        return true;
    }
#endif
    const bool small_batch = n_tokens <= 24 && ggml_is_quantized(static_cast<ggml_type>(a_type));
    return (small_batch || a_type == GGML_TYPE_Q8_0 ? sgemm_tuned : sgemm_plain)(params, m, n_tokens, k, a, lda, b, ldb, c, ldc, a_type, b_type, c_type);
}
