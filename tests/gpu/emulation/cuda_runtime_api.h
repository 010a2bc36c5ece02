/* What TensorRT's headers use of CUDA. */
#pragma once
typedef struct Stream *cudaStream_t;
typedef struct Event *cudaEvent_t;
