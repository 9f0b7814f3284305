# A leaf keeps its arrays alive, so the addresses that it returns last as long as it does.

cimport numpy as cnp
from libc.stdint cimport uintptr_t

from tntcomm._arrays.shortcut cimport Shortcut
from tntcomm._native cimport *

cdef int ARRAY, SCALAR, NUMBER, TEXT, EAGER, RECORDED, SYMBOLIC, SHAPELESS  # from kinds.py

cdef enum:
    NO_GPU = -1
    NUMPYS_DIMENSIONS = 64  # the most that an array has


cdef class Slab:
    cdef cnp.ndarray memory
    cdef size_t used

    cdef cnp.ndarray carve(self, cnp.dtype dtype, int ndim, cnp.npy_intp *shape)


cdef class Leaf:
    cdef object value  # as the user passed it
    cdef cnp.ndarray array  # its data; None for text
    cdef object copied_from  # on a GPU, kept until the copy has been made
    cdef int kind
    cdef object library  # its registered `Kind`, or None
    cdef Shortcut shortcut  # that has read it, or None
    cdef object elements  # its `Elements`, or None if they are numbers
    cdef bint is_scalar  # to the user; the data of one such element has dimensions
    cdef tnt_type type
    cdef int tracing
    cdef bint is_variable
    cdef bint is_mutable  # so that in `out` it is filled
    cdef bint is_tied  # its place in `out` is another leaf's too; see ties.pxi
    cdef int lazy_flags  # of a lazy view in `out`, and of the leaf whose target that is
    cdef int gpu  # unless NO_GPU, its arrays are device views
    cdef int home  # its GPU, also while it is on the host for a call that needs it there
    cdef size_t described_at  # its first word in the description
    cdef bint swapped  # not in native byte order
    cdef bint private  # `array` is a copy that nobody else sees
    cdef int axis  # along which an allgather joins it; -1 to flatten it
    cdef bint is_fortran  # and so is a new result
    cdef bint is_viewed  # the engine takes its arrays with any strides, and with `axis` in place
    cdef cnp.ndarray target  # the array of `out` that the result belongs in, or None
    cdef cnp.ndarray buffer  # where the engine writes the result
    cdef object result

    cdef cnp.dtype native_dtype(self)
    cdef int bring_to_host(self, bint with_data) except -1
    cdef cnp.ndarray on_host(self, cnp.ndarray array)
    cdef int prepare_to_fill(self) except -1
    cdef const char *read(self, bint must_copy) except? NULL
    cdef int flatten_elements(self) except -1
    cdef char *reserve(self, cnp.dtype dtype, int ndim, cnp.npy_intp *shape, Slab slab) except? NULL
    cdef cnp.ndarray _empty_on_gpu(self, cnp.dtype dtype, tuple shape)
    cdef int follow_cupy(self, cnp.ndarray written) except -1
    cdef object finish(self)
    cdef object placeholder(self)

cdef tnt_type native_type(object value) noexcept
cdef tnt_type plain_type(object value) noexcept
cdef cnp.ndarray new_array(cnp.dtype dtype, int ndim, cnp.npy_intp *shape, bint is_fortran=*)
cdef Leaf as_leaf(object value, bint allow_text)
cdef Leaf by_shortcut(Shortcut shortcut, object value)
cdef cnp.ndarray device_view(object on_gpu, cnp.dtype dtype)
cdef cnp.ndarray moved(cnp.ndarray array, int source, int destination, int ordinal)
cdef object stream_on(int ordinal)
cdef void *current_stream(int ordinal) except? NULL
cdef cnp.ndarray adopt(char *memory, cnp.dtype, int ndim, cnp.npy_intp *shape, bint is_fortran=*)
cdef cnp.ndarray view_at(owner, char *, cnp.dtype, int ndim, cnp.npy_intp *shape, bint is_fortran=*)
cdef cnp.ndarray view_in_c_order(object owner, uintptr_t address, cnp.dtype dtype, tuple shape)
