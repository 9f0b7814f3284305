// Needs nothing beyond the architecture's baseline: SSE2 on x86-64, NEON on Arm.
#define VECTOR_BYTES 16
#define KERNELS tnt_portable_kernels
#define KERNELS_NAME "portable"
#include "kernels_template.h"
