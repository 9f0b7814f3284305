// The part of XLA's foreign function interface that the handler uses, as of its version 0.3. It is
// declared here so that the build needs no JAX, and one binary serves every release.
#ifndef TNT_XLA_FFI_H
#define TNT_XLA_FFI_H

#include <stddef.h>
#include <stdint.h>

// XLA asks a handler for this when it is registered, and refuses a version that it has dropped.
enum { XLA_MAJOR = 0, XLA_MINOR = 3 };
enum { XLA_METADATA = 1 };
enum {
  XLA_DEADLINE_EXCEEDED = 4,
  XLA_RESOURCE_EXHAUSTED = 8,
  XLA_FAILED_PRECONDITION = 9,
  XLA_ABORTED = 10
};

typedef struct xla_error xla_error;
typedef struct xla_context xla_context;

// Most structs begin with this.
typedef struct {
  size_t size;
  struct xla_extension *extension;
} xla_head;

typedef struct {
  xla_head head;
  int major, minor;
} xla_version;

typedef struct {
  size_t size;
  xla_version version;
  uint32_t traits;
} xla_metadata;

typedef struct xla_extension {
  size_t size;
  int type;
  struct xla_extension *next;
  xla_metadata *metadata; // if the type is XLA_METADATA
} xla_extension;

typedef struct {
  xla_head head;
  const char *message;
  int code;
} xla_error_arguments;

typedef struct {
  xla_head head;
  xla_context *context;
  void *stream; // on CUDA, a CUstream
} xla_stream_arguments;

typedef struct {
  xla_head head;
  xla_context *context;
  int32_t ordinal;
} xla_ordinal_arguments;

typedef struct {
  xla_head head;
  xla_version version;
  const void *internal;
  xla_error *(*create_error)(xla_error_arguments *);
  void (*before_get_stream[3])(void);
  xla_error *(*get_stream)(xla_stream_arguments *);
  void (*before_get_ordinal[12])(void);
  xla_error *(*get_ordinal)(xla_ordinal_arguments *);
} xla_api;

typedef struct {
  xla_head head;
  int dtype;
  void *data;
  int64_t ndim, *shape;
} xla_buffer;

typedef struct {
  xla_head head;
  int64_t count;
  int *types;
  xla_buffer **buffers;
} xla_buffers;

typedef struct {
  int dtype;
  void *value;
} xla_scalar;

typedef struct {
  const char *text; // with no zero at its end
  size_t length;
} xla_text;

typedef struct {
  xla_head head;
  int64_t count;
  int *types;
  xla_text **names;
  void **values; // in the order of their names
} xla_attributes;

typedef struct {
  xla_head head;
  const xla_api *api;
  xla_context *context;
  int stage;
  xla_buffers operands, results;
  xla_attributes attributes;
} xla_call_frame;

#endif
