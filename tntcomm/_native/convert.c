// Conversions between a leaf's type and the type that travels.
#include <string.h>

#include "kernels.h"

#define TO_FLOAT64(element, VALUE)                                                                 \
  for (size_t i = 0; i < count; i++) {                                                             \
    element value;                                                                                 \
    memcpy(&value, from + i * sizeof value, sizeof value);                                         \
    double wide = (double)(VALUE);                                                                 \
    memcpy(to + i * sizeof wide, &wide, sizeof wide);                                              \
  }                                                                                                \
  break

static void integers_to_float64(char *to, const char *from, tnt_type type, size_t count) {
  switch (type) {
  case TNT_BOOL: TO_FLOAT64(uint8_t, value != 0);
  case TNT_INT8: TO_FLOAT64(int8_t, value);
  case TNT_UINT8: TO_FLOAT64(uint8_t, value);
  case TNT_INT16: TO_FLOAT64(int16_t, value);
  case TNT_UINT16: TO_FLOAT64(uint16_t, value);
  case TNT_INT32: TO_FLOAT64(int32_t, value);
  case TNT_UINT32: TO_FLOAT64(uint32_t, value);
  case TNT_INT64: TO_FLOAT64(int64_t, value);
  default: TO_FLOAT64(uint64_t, value);
  }
}

void tnt_convert(char *to, tnt_type to_type, const char *from, tnt_type from_type, size_t count) {
  (void)to_type;
  integers_to_float64(to, from, from_type, count);
}
