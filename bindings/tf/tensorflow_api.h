// The part of TensorFlow's stable C API that the ops use. It is looked up at run time, so the build
// needs no TensorFlow and one binary serves every version.
#ifndef TNT_TENSORFLOW_API_H
#define TNT_TENSORFLOW_API_H

#include <stddef.h>
#include <stdint.h>

typedef struct TF_Status TF_Status;
typedef struct TF_Tensor TF_Tensor;
typedef struct TF_OpDefinitionBuilder TF_OpDefinitionBuilder;
typedef struct TF_KernelBuilder TF_KernelBuilder;
typedef struct TF_OpKernelConstruction TF_OpKernelConstruction;
typedef struct TF_OpKernelContext TF_OpKernelContext;

enum {
  TF_OK = 0,
  TF_DEADLINE_EXCEEDED = 4,
  TF_RESOURCE_EXHAUSTED = 8,
  TF_FAILED_PRECONDITION = 9,
  TF_ABORTED = 10
};
enum { TF_INT64 = 9 };

// clang-format off
#define TF_FUNCTIONS(X) \
  X(TF_Status *, NewStatus, (void)) \
  X(void, DeleteStatus, (TF_Status *)) \
  X(void, SetStatus, (TF_Status *, int code, const char *message)) \
  X(int, GetCode, (const TF_Status *)) \
  X(size_t, DataTypeSize, (int type)) \
  X(TF_Tensor *, NewTensor, (int type, const int64_t *shape, int ndim, void *data, size_t bytes, \
                             void (*release)(void *, size_t, void *), void *argument)) \
  X(void, DeleteTensor, (TF_Tensor *)) \
  X(int, ExpectedOutputDataType, (TF_OpKernelContext *, int)) \
  X(int, NumDims, (const TF_Tensor *)) \
  X(int64_t, Dim, (const TF_Tensor *, int)) \
  X(void *, TensorData, (const TF_Tensor *)) \
  X(TF_OpDefinitionBuilder *, NewOpDefinitionBuilder, (const char *name)) \
  X(void, OpDefinitionBuilderAddAttr, (TF_OpDefinitionBuilder *, const char *)) \
  X(void, OpDefinitionBuilderAddInput, (TF_OpDefinitionBuilder *, const char *)) \
  X(void, OpDefinitionBuilderAddOutput, (TF_OpDefinitionBuilder *, const char *)) \
  X(void, OpDefinitionBuilderSetIsStateful, (TF_OpDefinitionBuilder *, _Bool)) \
  X(void, OpDefinitionBuilderSetShapeInferenceFunction, \
    (TF_OpDefinitionBuilder *, void (*)(void *, TF_Status *))) \
  X(void, ShapeInferenceContextSetUnknownShape, (void *, TF_Status *)) \
  X(void, RegisterOpDefinition, (TF_OpDefinitionBuilder *, TF_Status *)) \
  X(TF_KernelBuilder *, NewKernelBuilder, (const char *op, const char *device, \
    void *(*create)(TF_OpKernelConstruction *), void (*compute)(void *, TF_OpKernelContext *), \
    void (*destroy)(void *))) \
  X(void, KernelBuilder_HostMemory, (TF_KernelBuilder *, const char *argument)) \
  X(void, RegisterKernelBuilder, (const char *name, TF_KernelBuilder *, TF_Status *)) \
  X(void, OpKernelConstruction_GetAttrInt64, \
    (TF_OpKernelConstruction *, const char *, int64_t *, TF_Status *)) \
  X(void, OpKernelContext_Failure, (TF_OpKernelContext *, TF_Status *)) \
  X(int, NumInputs, (TF_OpKernelContext *)) \
  X(void, GetInput, (TF_OpKernelContext *, int, TF_Tensor **, TF_Status *)) \
  X(void, SetOutput, (TF_OpKernelContext *, int, const TF_Tensor *, TF_Status *)) \
  X(TF_Tensor *, AllocateOutput, (TF_OpKernelContext *, int, int type, const int64_t *shape, \
                                  int ndim, size_t bytes, TF_Status *)) \
  X(TF_Tensor *, ForwardInputOrAllocateOutput, (TF_OpKernelContext *, const int *inputs, \
    int input_count, int output, const int64_t *shape, int ndim, int *forwarded, TF_Status *))
// clang-format on

#define TF_POINTER(result, name, parameters) result(*name) parameters;
extern struct tensorflow_api {
  TF_FUNCTIONS(TF_POINTER)
} tf;

#endif
