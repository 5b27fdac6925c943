# Compiler settings for ggml's x86 kernels. docs/performance.md has the measurements.
# Results are bit-identical: GCC only schedules, unrolls and prefetches, and sgemm_choice.cpp
# selects among kernels that accumulate in the same order.
option(LLAMA_CFFI_TUNING "Tune GCC for ggml's x86 kernels" ON)
if(NOT (LLAMA_CFFI_TUNING AND cpu_backends AND GGML_LLAMAFILE
        AND CMAKE_C_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU"
        AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64"))
    return()
endif()

include(CheckSymbolExists)

# Sets `result` to AVX512, AVX2, or empty if the backend has neither.
function(get_instruction_set backend result)
    get_property(options TARGET ${backend} PROPERTY COMPILE_OPTIONS)
    list(FILTER options INCLUDE REGEX "^-m")
    list(JOIN options " " CMAKE_REQUIRED_FLAGS)
    check_symbol_exists(__AVX512F__ stddef.h ${backend}_AVX512)
    check_symbol_exists(__AVX2__ stddef.h ${backend}_AVX2)
    if(${backend}_AVX512)
        set(${result} AVX512 PARENT_SCOPE)
    elseif(${backend}_AVX2)
        set(${result} AVX2 PARENT_SCOPE)
    else()
        set(${result} "" PARENT_SCOPE)
    endif()
endfunction()

set(choice "${CMAKE_CURRENT_LIST_DIR}/sgemm_choice.cpp")
foreach(backend ${cpu_backends})
    get_instruction_set(${backend} kind)
    if(kind)
        set_target_properties(${backend} PROPERTIES TUNED_ANY ON TUNED_${kind} ON)
        target_sources(${backend} PRIVATE "${choice}")
    endif()
endforeach()

# The backends share their sources, so a generator expression tests the current target.
function(add_tuning_options kind source)
    foreach(option ${ARGN})
        set_property(SOURCE "${source}" TARGET_DIRECTORY ggml APPEND PROPERTY COMPILE_OPTIONS
            "$<$<BOOL:$<TARGET_PROPERTY:TUNED_${kind}>>:${option}>")
    endforeach()
endfunction()

set(kernels "${LLAMA_SOURCE}/ggml/src/ggml-cpu")
set(schedule -fschedule-insns -fsched-pressure)
# By default, GCC considers these loops too short for prefetching, or unrolls them.
# Below, prefetch-latency sets the distance, and simultaneous-prefetches the number of arrays.
set(prefetch -fprefetch-loop-arrays --param=max-unrolled-insns=1
    --param=min-insn-to-prefetch-ratio=1 --param=prefetch-min-insn-to-mem-ratio=1)

add_tuning_options(ANY "${kernels}/arch/x86/quants.c"
    ${prefetch} --param=prefetch-latency=1500 --param=simultaneous-prefetches=10000)
add_tuning_options(ANY "${kernels}/arch/x86/repack.cpp" ${schedule})
add_tuning_options(AVX512 "${kernels}/arch/x86/repack.cpp"
    ${prefetch} --param=prefetch-latency=3500 --param=simultaneous-prefetches=10000)

# Flash attention reads a short row from each KV cell. Unrolled, each load instruction
# runs once a row, and the processor's prefetcher sees a fixed stride. Sixteen covers heads of 128.
add_tuning_options(ANY "${kernels}/ops.cpp"
    -funroll-loops -fno-web --param=max-unroll-times=16 --param=max-average-unrolled-insns=160)

# Tuning for Zen, GCC loads the float kernels' operands again for each multiplication.
add_tuning_options(ANY "${kernels}/llamafile/sgemm.cpp" -Dllamafile_sgemm=sgemm_plain -mtune=generic)
add_tuning_options(AVX2 "${choice}"
    ${schedule} ${prefetch} --param=prefetch-latency=16000 --param=simultaneous-prefetches=700)
# AVX-512's larger tiles spill registers unless their loads stay near their uses.
add_tuning_options(AVX512 "${choice}" -mtune=generic ${schedule} --param=max-pending-list-length=4
    ${prefetch} --param=prefetch-latency=48000 --param=simultaneous-prefetches=3150)
