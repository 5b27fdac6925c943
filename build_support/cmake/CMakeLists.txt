# Builds the llama.cpp in LLAMA_SOURCE as shared libraries that are private to llama_cffi.
cmake_minimum_required(VERSION 3.24)
set(CMAKE_BUILD_TYPE Release CACHE STRING "Without NDEBUG, more kinds of bad input abort")
project(llama_cffi C CXX)

option(BUILD_SHARED_LIBS "" ON)
option(GGML_OPENMP "OpenMP hangs in a forked child" OFF)
option(LLAMA_ALL_WARNINGS "" OFF)
option(LLAMA_BUILD_COMMON "" ON)
option(LLAMA_BUILD_MTMD "" ON)
option(LLAMA_OPENSSL "" OFF)
option(LLAMA_SUBPROCESS "mtmd would start ffmpeg from the PATH" OFF)

set(CMAKE_INSTALL_MESSAGE NEVER)
if(APPLE)
    set(CMAKE_INSTALL_RPATH "@loader_path")
else()
    set(CMAKE_INSTALL_RPATH "$ORIGIN")
endif()
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    # Bind every symbol at load, before another ggml can enter the process. DT_RPATH, unlike
    # DT_RUNPATH, is searched before LD_LIBRARY_PATH.
    add_link_options("LINKER:-z,now" "LINKER:--disable-new-dtags")
endif()
# STB_GNU_UNIQUE symbols are shared by the whole process, even with RTLD_LOCAL.
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-gnu-unique>")
# GCC's overflow warnings in llama.cpp are false positives.
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-stringop-overflow>")
# MSVC assumes that C functions never throw, but a failed ggml assertion throws through them.
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,MSVC>:/EHsc->")

# Otherwise llama.cpp would run git and report the commit of the enclosing repository.
set(GIT_EXE OFF)
set(LLAMA_BUILD_NUMBER 0)

add_subdirectory("${LLAMA_SOURCE}" llama.cpp)
# ggml-cpu, or in a portable build one plug-in per CPU variant.
set(cpu_backends ${GGML_AVAILABLE_BACKENDS})
list(FILTER cpu_backends INCLUDE REGEX "^ggml-cpu")
include(tuning.cmake)

# The RPC protocol versions must match exactly, so an RPC build includes its own server.
if(GGML_RPC)
    add_subdirectory("${LLAMA_SOURCE}/tools/rpc" rpc-server)
    # Its backends are linked in. This keeps it from loading more from the working directory.
    target_compile_definitions(ggml-rpc-server PRIVATE ggml_backend_load_all=ggml_time_init)
    install(TARGETS ggml-rpc-server RUNTIME DESTINATION . COMPONENT llama_cffi)
endif()

# A small library per CPU backend checks its required features before the backend is loaded.
foreach(backend ${cpu_backends})
    string(REPLACE ggml-cpu cpu_check check ${backend})
    add_library(${check} MODULE cpu_check.c)
    target_compile_options(${check} PRIVATE $<TARGET_PROPERTY:${backend},COMPILE_OPTIONS>)
    if(TARGET ${backend}-feats)
        target_link_libraries(${check} PRIVATE ${backend}-feats) # ggml_backend_score
    endif()
    list(APPEND checks ${check})
endforeach()

# Unique file names keep the dynamic loader from reusing another package's ggml.
foreach(library ${checks} ggml-base ggml ${GGML_AVAILABLE_BACKENDS} llama llama-common mtmd)
    if(TARGET ${library})
        set_property(TARGET ${library} PROPERTY OUTPUT_NAME llama_cffi_${library})
        set_property(TARGET ${library} PROPERTY VERSION)
        set_property(TARGET ${library} PROPERTY SOVERSION)
        install(TARGETS ${library}
            LIBRARY DESTINATION . COMPONENT llama_cffi
            RUNTIME DESTINATION . COMPONENT llama_cffi
            ARCHIVE DESTINATION link COMPONENT llama_cffi
            PUBLIC_HEADER DESTINATION unused
            PRIVATE_HEADER DESTINATION unused)
    endif()
endforeach()
