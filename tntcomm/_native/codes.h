// The element types, ops and collectives. C, CUDA, Cython and Python all take their codes from
// these lists. NVRTC compiles this file too, so it includes nothing.
#ifndef TNT_CODES_H
#define TNT_CODES_H

// clang-format off

// A row has a code, a name and a size. Bool and the integers come first. Opaque elements are only
// moved, never reduced.
#define TNT_TYPES(ROW) \
  ROW(BOOL, "bool", 1) \
  ROW(INT8, "int8", 1) ROW(UINT8, "uint8", 1) ROW(INT16, "int16", 2) ROW(UINT16, "uint16", 2) \
  ROW(INT32, "int32", 4) ROW(UINT32, "uint32", 4) ROW(INT64, "int64", 8) ROW(UINT64, "uint64", 8) \
  ROW(FLOAT16, "float16", 2) ROW(BFLOAT16, "bfloat16", 2) \
  ROW(FLOAT32, "float32", 4) ROW(FLOAT64, "float64", 8) \
  ROW(COMPLEX64, "complex64", 8) ROW(COMPLEX128, "complex128", 16) \
  ROW(OPAQUE, "opaque", 1)

#define TNT_OPS(ROW) \
  ROW(SUM, "sum", ) ROW(MEAN, "mean", ) ROW(PROD, "prod", ) ROW(MIN, "min", ) ROW(MAX, "max", ) \
  ROW(AND, "and", ) ROW(OR, "or", ) \
  ROW(BITAND, "bitand", ) ROW(BITOR, "bitor", ) ROW(BITXOR, "bitxor", )

// A row ends with the collective's traits, which types.h explains.
#define TNT_COLLECTIVES(ROW) \
  ROW(ALLREDUCE, "allreduce", .reduces = 1, .may_slice = 1, .is_core = 1) \
  ROW(BROADCAST, "broadcast", .from_root = 1, .may_use_cma = 1, .is_core = 1) \
  ROW(ALLGATHER, "allgather", .gathers = 1, .may_use_cma = 1, .is_core = 1) \
  ROW(BARRIER, "barrier", .is_core = 1) \
  ROW(REDUCE, "reduce", .reduces = 1, .to_root = 1, .may_slice = 1) \
  ROW(GATHER, "gather", .gathers = 1, .to_root = 1, .may_use_cma = 1) \
  ROW(REDUCE_SCATTER, "reduce_scatter", .reduces = 1, .cuts = 1) \
  ROW(SCATTER, "scatter", .from_root = 1, .cuts = 1, .may_use_cma = 1) \
  ROW(ALLTOALL, "alltoall", .cuts = 1, .exchanges = 1, .may_use_cma = 1) \
  ROW(SCAN, "scan", .reduces = 1, .is_prefix = 1) \
  ROW(EXCLUSIVE_SCAN, "exclusive_scan", .reduces = 1, .is_prefix = 1)

// clang-format on

#define TNT_CODE(code, ...) TNT_##code,
#define TNT_NAME(code, name, ...) name,

typedef enum { TNT_TYPES(TNT_CODE) TNT_TYPE_COUNT } tnt_type;
typedef enum { TNT_OPS(TNT_CODE) TNT_OP_COUNT } tnt_op;
typedef enum { TNT_COLLECTIVES(TNT_CODE) TNT_COLLECTIVE_COUNT } tnt_collective;

#endif
