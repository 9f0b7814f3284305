// Conversions between a leaf's type and the type that travels.
#include <string.h>

#include "float_mode.h"
#include "kernels.h"

#define TO_FLOAT64(element, VALUE)                                                                 \
  for (size_t i = 0; i < count; i++) {                                                             \
    element value;                                                                                 \
    memcpy(&value, from + i * sizeof value, sizeof value);                                         \
    double wide = (double)(VALUE);                                                                 \
    memcpy(to + i * sizeof wide, &wide, sizeof wide);                                              \
  }                                                                                                \
  break

static void to_float64(char *to, const char *from, tnt_type type, size_t count) {
  switch (type) {
  case TNT_BOOL: TO_FLOAT64(uint8_t, value != 0);
  case TNT_INT8: TO_FLOAT64(int8_t, value);
  case TNT_UINT8: TO_FLOAT64(uint8_t, value);
  case TNT_INT16: TO_FLOAT64(int16_t, value);
  case TNT_UINT16: TO_FLOAT64(uint16_t, value);
  case TNT_INT32: TO_FLOAT64(int32_t, value);
  case TNT_UINT32: TO_FLOAT64(uint32_t, value);
  case TNT_INT64: TO_FLOAT64(int64_t, value);
  case TNT_FLOAT32: TO_FLOAT64(float, value);
  default: TO_FLOAT64(uint64_t, value);
  }
}

// Through a block of float32.
static void convert_float64(char *to, tnt_type to_type, const char *from, tnt_type from_type,
                            size_t count) {
  enum { BLOCK = 512 };
  float block[BLOCK];
  for (size_t at = 0; at < count; at += BLOCK) {
    size_t length = tnt_min(BLOCK, count - at);
    char *target = to + at * tnt_type_bytes(to_type);
    const char *source = from + at * tnt_type_bytes(from_type);
    if (to_type == TNT_FLOAT64) {
      tnt_best_kernels->widen[from_type]((char *)block, source, length);
      to_float64(target, (char *)block, TNT_FLOAT32, length);
      continue;
    }
    for (size_t i = 0; i < length; i++) {
      double wide;
      memcpy(&wide, source + i * sizeof wide, sizeof wide);
      block[i] = (float)wide;
    }
    tnt_best_kernels->narrow[to_type](target, (char *)block, length);
  }
}

void tnt_convert(char *to, tnt_type to_type, const char *from, tnt_type from_type, size_t count) {
  uint64_t mode = tnt_enter_default_float_mode();
  if (tnt_is_integer(from_type))
    to_float64(to, from, from_type, count);
  else if (from_type == TNT_FLOAT32)
    tnt_best_kernels->narrow[to_type](to, from, count);
  else if (to_type == TNT_FLOAT32)
    tnt_best_kernels->widen[from_type](to, from, count);
  else
    convert_float64(to, to_type, from, from_type, count);
  tnt_restore_float_mode(mode);
}
