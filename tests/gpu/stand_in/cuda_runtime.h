// All that nccl.h needs of CUDA's runtime.
#include <cuda.h>
#include <stddef.h>
typedef CUstream cudaStream_t;
typedef CUevent cudaEvent_t;
