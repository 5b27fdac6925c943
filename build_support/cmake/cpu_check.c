// Compiled with the flags of one of ggml's CPU backends, so the predefined macros list its features.
// It is loaded before the backend, so a missing CPU feature causes an error instead of SIGILL.

// A defined feature macro expands to "1"; an undefined one to its own name.
#define STRINGIFY(text) #text

#ifdef _WIN32
__declspec(dllexport) const char *missing_cpu_feature(void);
#endif

#if defined(__x86_64__) && defined(__GNUC__)

#define REQUIRE(macro, feature) \
    if (sizeof STRINGIFY(macro) == sizeof "1" && !__builtin_cpu_supports(feature)) return feature

__attribute__((target("arch=x86-64"))) const char *missing_cpu_feature(void) {
    __builtin_cpu_init();
    REQUIRE(__SSE4_2__, "sse4.2");
    REQUIRE(__AVX__, "avx");
    REQUIRE(__AVX2__, "avx2");
    REQUIRE(__FMA__, "fma");
    REQUIRE(__BMI2__, "bmi2");
    REQUIRE(__AVX512F__, "avx512f");
    REQUIRE(__AVX512BW__, "avx512bw");
    REQUIRE(__AVX512VL__, "avx512vl");
    REQUIRE(__AVX512VBMI__, "avx512vbmi");
    REQUIRE(__AVX512VNNI__, "avx512vnni");
#if __GNUC__ >= 11 || __clang_major__ >= 19
    REQUIRE(__F16C__, "f16c");
    REQUIRE(__AVXVNNI__, "avxvnni");
    REQUIRE(__AVX512BF16__, "avx512bf16");
    REQUIRE(__AMX_INT8__, "amx-int8");
#endif
    return 0;
}

#elif defined(_M_X64)

#include <windows.h>

#define REQUIRE(macro, flag, feature) \
    if (sizeof STRINGIFY(macro) == sizeof "1" && !IsProcessorFeaturePresent(flag)) return feature

const char *missing_cpu_feature(void) {
    REQUIRE(__AVX__, PF_AVX_INSTRUCTIONS_AVAILABLE, "avx");
    REQUIRE(__AVX2__, PF_AVX2_INSTRUCTIONS_AVAILABLE, "avx2");
    REQUIRE(__AVX512F__, PF_AVX512F_INSTRUCTIONS_AVAILABLE, "avx512f");
    return 0;
}

#else

const char *missing_cpu_feature(void) { return 0; }

#endif
