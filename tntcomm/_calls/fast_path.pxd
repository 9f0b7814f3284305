# After `prepare_fast` has returned True, call `run_fast` once. Neither keeps the `FastCall`.

from tntcomm._calls.request cimport Request
from tntcomm._core cimport Communicator
from tntcomm._engine.builder cimport LeafStorage, LeafViews, Options
from tntcomm._engine.operation cimport Operation
from tntcomm._native cimport *

cdef object DECLINED

cdef struct FastCall:
    Operation *operation  # zeroed
    tnt_description description
    LeafStorage storage
    LeafViews views
    int axis
    bint is_fortran

cdef tnt_type describe_plain(tnt_description *, const Options *options, x, int kind) noexcept
cdef bint prepare_fast(
    FastCall *call, Communicator communicator, const Options *options, object x, object out,
    uint64_t form, int kind,
) except -1
cdef object run_fast(FastCall *call, Communicator communicator, int code, object x, object out)
cdef object reduce_float(FastCall *call, Communicator, const Options *options, object x)
cdef object run_by_shortcut(FastCall *, Communicator, const Options *, x, out, uint64_t form)
cdef Request fast_request(Communicator, const Options *options, x, out, uint64_t form)
