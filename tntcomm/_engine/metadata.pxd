# The phases in which ranks exchange what a flag of the header asks for. Each begins the next phase
# and returns PENDING, or returns why the operation has failed.

from tntcomm._engine.operation cimport Operation
from tntcomm._engine.paths cimport Paths
from tntcomm._transport.status cimport Status

cdef Status disagree(Paths *, Operation *, Status verdict) noexcept nogil
cdef Status size_reports(Paths *, Operation *) noexcept nogil
cdef Status gather_reports(Paths *, Operation *) noexcept nogil
cdef Status size_form(Paths *, Operation *) noexcept nogil
cdef Status share_form(Paths *, Operation *) noexcept nogil
cdef Status move_with_form(Paths *, Operation *) noexcept nogil
cdef Status measure(Paths *, Operation *) noexcept nogil
cdef Status move_uneven(Paths *, Operation *) noexcept nogil
cdef Status count_rows(Paths *, Operation *) noexcept nogil
cdef Status exchange(Paths *, Operation *) noexcept nogil
