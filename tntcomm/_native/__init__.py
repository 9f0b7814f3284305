"""The C library: kernels, layouts, shared memory and waiting."""
