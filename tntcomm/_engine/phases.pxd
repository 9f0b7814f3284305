from tntcomm._engine.operation cimport Operation
from tntcomm._engine.paths cimport Paths
from tntcomm._native cimport tnt_progress
from tntcomm._transport.status cimport Status

# Does a bounded amount of work on the first queued operation. It sets `outcome` with TNT_DONE.
cdef tnt_progress advance_operation(Paths *, Operation *, Status *outcome) noexcept nogil
