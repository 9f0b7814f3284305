# These check a call, and raise before anything is sent. A caller that catches an error must then
# `refuse` the call, so that later calls stay paired.

from tntcomm._arrays.nest cimport Nest
from tntcomm._calls.request cimport Request
from tntcomm._core cimport Communicator
from tntcomm._engine.builder cimport Options
from tntcomm._native cimport *

cdef enum:
    ANY_GPU = -2  # as the GPU of a value of stand-ins, whose site will learn which it is

cdef Nest flatten_for(const Options *options, object value, bint is_root, object stand_in=*)
cdef Request prepare(Communicator communicator, const Options *options, Nest value, object out)
cdef int describe_refusal(tnt_description *description, object error) except -1
cdef int refuse(Communicator communicator, int code, object error) except -1
