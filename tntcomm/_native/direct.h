// Transfers that read and write the peers' own arrays, where those lie in allocations.
//
// In the first step a rank whose leaves allow it posts a table of their places, and no data. Each
// rank adds its *offer* to its slot's head, so that all choose alike:
//
// - If all inputs have places, ranks *pull*: they read what they need from them.
// - If all outputs have places, ranks *push*: they write to them. A sliced reduction does both, and
//   if it cannot push, it hands its slices out through the slots.
// - Otherwise the transfer starts again, through the slots.
//
// Unless all tables name the same allocations, the ranks then vote on whether each maps them all.
// Each further step covers a chunk, and the last says that all ranks have done with the arrays.
//
// A rank that gives up *revokes* the group's transfer. No peer then begins a push or posts a step,
// so none returns with data that it read too late. One that was stopped in mid-push still writes
// when it resumes, so the rank also detaches its outputs from the file.
#ifndef TNT_DIRECT_H
#define TNT_DIRECT_H

#include "places.h"
#include "tuner.h"

// The bits of an offer. The ranks' offers are merged by "or".
enum {
  TNT_HAS_TABLE = 1,
  TNT_LACKS_TABLE = 2,
  TNT_PLAIN_INPUT = 4,
  TNT_PLAIN_OUTPUT = 8,
  TNT_OUT_OF_REACH = 16, // in the vote
};

typedef enum { TNT_NOT_DIRECT, TNT_OFFERING, TNT_VOTING, TNT_MOVING } tnt_direct_stage;

typedef struct {
  tnt_direct_stage stage;
  uint8_t offer;
  bool lends_output; // its table has places for that
  bool pushes;
  uint64_t count;   // of the transfers that have been direct
  tnt_tuner *tuner; // or NULL
  tnt_places places;
  tnt_tuner tuners[TNT_COLLECTIVE_COUNT][TNT_TUNED_SIZES];
} tnt_direct;

struct tnt_shared;

// For a transfer that is planned as a buffered one. Any stage but NOT_DIRECT holds that plan up.
void tnt_offer_direct(struct tnt_shared *shared);

// Call after a step, with all ranks' offers. TNT_FAILED means that the transfer must start again.
tnt_progress tnt_advance_direct(struct tnt_shared *shared, unsigned offers);
void tnt_end_direct(struct tnt_shared *shared);

bool tnt_is_revoked(const struct tnt_shared *shared);
void tnt_revoke_direct(struct tnt_shared *shared);

#endif
