// nccl.h includes this, and needs nothing from it.
