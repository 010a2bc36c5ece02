# Builds libedgessm_plugin.so: the model's kernels behind launch.h, and its TensorRT plugin.
#
#   cmake -S . -B build -DCMAKE_CUDA_ARCHITECTURES=87 && cmake --build build
#
# If TensorRT's headers are not in a usual place, name their folder in TENSORRT_INCLUDE_DIR.
# With -DEDGESSM_TENSORRT=OFF the library has only the C entry point.
cmake_minimum_required(VERSION 3.18)
project(edgessm_plugin LANGUAGES CXX CUDA)
option(EDGESSM_TENSORRT "Include the TensorRT plugin" ON)

add_library(edgessm_plugin SHARED launch.cu)
target_include_directories(edgessm_plugin INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
# Hidden, because the libraries of different models have kernels of the same names.
set_target_properties(edgessm_plugin PROPERTIES
  CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden
  CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
target_link_options(edgessm_plugin PRIVATE LINKER:-Bsymbolic)
# The kernels match the C engine only if no product and sum are contracted.
target_compile_options(edgessm_plugin PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false -Xcudafe=--diag_suppress=177>)

if(EDGESSM_TENSORRT)
  find_path(TENSORRT_INCLUDE_DIR NvInferRuntime.h HINTS ENV TENSORRT_INCLUDE_DIR REQUIRED)
  target_sources(edgessm_plugin PRIVATE plugin.cpp)
  target_include_directories(edgessm_plugin SYSTEM PRIVATE
    "${TENSORRT_INCLUDE_DIR}" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
endif()
