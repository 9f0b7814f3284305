// How a framework's native ops call the engine, without the GIL.
//
// While a graph is traced, Python makes a *site* of everything about a collective but its leaves'
// shapes and data: group, options, structure and types. An op passes the site's number back here.
// A site may also be a send or a receive, whose leaves are given as a broadcast's are.
#ifndef TNT_TABLE_H
#define TNT_TABLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Raise it with any change to this file. A binding refuses a table of another version.
enum { TNT_TABLE_VERSION = 6 };

// Dense and in C order; an allgather's leaf has the joined axis first. An alltoall has one more
// leaf than its value: int64 splits, or a scalar for none, whose result is the rows from each rank.
typedef struct {
  const void *input;
  // May be the input, except where rows are joined or cut. There NULL asks for memory, which
  // `finish` puts here for the binding to `free` or, on a GPU, `take`. Other outputs must have room
  // for exactly the result of ranks that all have this rank's shape.
  void *output;
  const int64_t *shape;
  int ndim;
  int64_t rows;     // of such a result, set by `finish`
  bool is_borrowed; // the binding cannot keep the memory after a failure
} tnt_leaf;

typedef enum { TNT_SUCCESS, TNT_RANKS_DISAGREE, TNT_RANKS_LATE, TNT_GROUP_ENDED } tnt_outcome;

typedef struct {
  char *message;       // for the binding to `free`; NULL if there was no memory for it
  bool buffers_in_use; // the leaves' memory may yet be used; pass it to `hold`
} tnt_report;

typedef void (*tnt_release)(void *owner);

typedef struct {
  uint32_t version;
  int64_t process; // random; a site's number means nothing in a process with another
  // Takes the group's next sequence number, and returns what to pass to `finish`. With `on_gpu` the
  // leaves are in the memory of the site's GPU, and as their stream is unknown this first waits for
  // that GPU.
  void *(*start)(int64_t site, const tnt_leaf *leaves, int in_background, int on_gpu);
  // As `start`, for leaves on the GPU with that ordinal; an alltoall's last leaf is on the host.
  // The call follows the work that the CUstream has now. `finish` has the stream's later work
  // follow the call, and does not wait for the GPU. So that work may reuse the leaves' memory, also
  // after a failure, and no report says that buffers are in use.
  void *(*start_on_stream)(int64_t site, const tnt_leaf *leaves, int ordinal, void *stream);
  // Waits. Call it exactly once. Unless it returns TNT_SUCCESS, it fills in the report.
  tnt_outcome (*finish)(void *started, tnt_leaf *leaves, tnt_report *report);
  // Copies `bytes` of an allgather's result on a GPU, and frees it. It waits for that GPU, and
  // returns 0 for success.
  int (*take)(int64_t site, void *target, void *result, size_t bytes);
  // Returns whether `finish` would return at once.
  int (*is_done)(void *started);
  // After a report of buffers in use: calls `release(owner)` once they are not, on any thread.
  void (*hold)(void *started, tnt_release release, void *owner);
} tnt_table;

#endif
