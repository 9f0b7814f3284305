# For the advancer. Advance one operation until TNT_DONE before the next, or abandon the paths.

from tntcomm._engine.operation cimport Operation
from tntcomm._engine.paths cimport Paths
from tntcomm._engine.status cimport Status
from tntcomm._native cimport *

cdef tnt_progress advance_operation(Paths *, Operation *, Status *outcome) noexcept nogil
cdef void abandon_paths(Paths *paths, Operation *head) noexcept nogil
cdef void release_paths(Paths *paths) noexcept nogil
