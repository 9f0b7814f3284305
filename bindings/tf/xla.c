// The collectives as an XLA custom call on the CPU. XLA has no stable C interface for this, so all
// that depends on its C++ is here; `tntcomm/tf/_xla.py` probes it before the first use.
#include <stdlib.h>
#include <string.h>

#include "binding.h"

// libstdc++'s std::string. The text lies within it if short, else in memory from operator new.
typedef struct {
  char *text;
  size_t length;
  union {
    size_t capacity;
    char inside[16];
  };
} cxx_string;

// XlaCustomCallStatus: a std::optional<std::string> that holds a message after a failure.
typedef struct {
  cxx_string message;
  bool failed;
} xla_status;

static void (*set_failure)(xla_status *, const char *, size_t); // the CPU wheels lack it
static void *(*operator_new)(size_t);

static void fail(xla_status *status, const char *message) {
  size_t length = strlen(message);
  if (set_failure) {
    set_failure(status, message, length);
    return;
  }
  char *text = memcpy(operator_new(length + 1), message, length + 1);
  *status = (xla_status){{text, length, {length}}, true};
}

// The operands and results are a token, which only orders the calls, and then the leaves.
// `config` holds numbers in decimal: process, site and the count of leaves, then for each leaf its
// number of dimensions and the dimensions.
static void collective(void *output, const void **inputs, const char *config, size_t length,
                       xla_status *status) {
  char *cursor = (char *)config;
  int64_t process = strtoll(cursor, &cursor, 10), site = strtoll(cursor, &cursor, 10);
  size_t count = strtoull(cursor, &cursor, 10);
  // XLA passes a lone result as it is, and several as a list.
  void **outputs = count ? output : &output;
  *(int32_t *)outputs[0] = 0;
  if (process != table->process) {
    fail(status, FOREIGN_GRAPH);
    return;
  }
  tnt_leaf *leaves = malloc(count * sizeof *leaves + length * sizeof(int64_t));
  if (!leaves) {
    fail(status, NO_MEMORY);
    return;
  }
  int64_t *shape = (int64_t *)(leaves + count);
  for (size_t i = 0; i < count; i++) {
    leaves[i] =
        (tnt_leaf){inputs[i + 1], outputs[i + 1], shape, (int)strtol(cursor, &cursor, 10), 0, true};
    // An empty result may have no address, and NULL would ask the engine for memory.
    if (!leaves[i].output) leaves[i].output = leaves;
    for (int axis = 0; axis < leaves[i].ndim; axis++) *shape++ = strtoll(cursor, &cursor, 10);
  }
  tnt_report report;
  if (table->finish(table->start(site, leaves, false, false), leaves, &report) != TNT_SUCCESS) {
    fail(status, report.message ? report.message : NO_MEMORY);
    free(report.message);
  }
  free(leaves);
}

static void set_short_string(cxx_string *string, const char *text) {
  string->length = strlen(text);
  string->text = memcpy(string->inside, text, string->length + 1);
}

// Returns NULL, or what went wrong.
EXPORT const char *tnt_register_xla(void) {
  void *(*global)(void);
  void (*add)(void *, const cxx_string *, void *, const cxx_string *);
  *(void **)&global = find_symbol("_ZN3xla24CustomCallTargetRegistry6GlobalEv");
  *(void **)&add = find_symbol("_ZN3xla24CustomCallTargetRegistry8RegisterERKNSt7__cxx1112basic_"
                               "stringIcSt11char_traitsIcESaIcEEEPvS8_");
  *(void **)&set_failure = find_symbol("XlaCustomCallStatusSetFailure");
  *(void **)&operator_new = find_symbol("_Znwm");
  if (!global || !add || !operator_new) return "its registry of custom calls was not found";
  cxx_string name, platform;
  set_short_string(&name, "tntcomm");
  set_short_string(&platform, "Host");
  add(global(), &name, (void *)collective, &platform);
  return NULL;
}
