# Builds the llama-server in LLAMA_SOURCE against the libraries in LIBRARY_DIRECTORY, so that a GPU
# backend's kernels are not compiled a second time.
cmake_minimum_required(VERSION 3.24)
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
project(linked_server C CXX)
find_package(Threads REQUIRED)

# Upstream's subdirectories read these.
set(PROJECT_SOURCE_DIR "${LLAMA_SOURCE}")
set(LLAMA_BUILD_COMMON ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/bin")
# They also call these, which only add warning flags and collect licences.
function(llama_add_compile_flags)
endfunction()
function(license_add_file)
endfunction()
add_subdirectory("${LLAMA_SOURCE}/vendor" vendor)

add_library(llama-common INTERFACE)
add_library(mtmd ALIAS llama-common)
target_compile_features(llama-common INTERFACE cxx_std_17)
target_link_libraries(llama-common INTERFACE vendor::nlohmann vendor::sheredom Threads::Threads)
foreach(directory include ggml/include common tools/mtmd)
    target_include_directories(llama-common INTERFACE "${LLAMA_SOURCE}/${directory}")
endforeach()
target_link_directories(llama-common INTERFACE "${LIBRARY_DIRECTORY}")
foreach(library llama-common mtmd llama ggml ggml-base)
    target_link_libraries(llama-common INTERFACE llama_cffi_${library})
endforeach()

add_subdirectory("${LLAMA_SOURCE}/ui/apps/chat" ui)
add_subdirectory("${LLAMA_SOURCE}/tools/server" server)
