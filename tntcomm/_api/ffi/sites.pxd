# A site does not change once it is made, but for gaining its model for a GPU. Any thread may
# acquire one, and must then release it.

from cpython.ref cimport PyObject

from tntcomm._engine.operation cimport Operation
from tntcomm._engine.returned cimport ReturnedCalls
from tntcomm._engine.work_queue cimport WorkQueue
from tntcomm._native cimport *

cdef struct Placeholder:  # a leaf whose shape and data are still to come
    size_t first_word, end_word  # of its stand-in, in the description
    size_t spelled_words  # that follow those, for a dtype that the engine does not know
    int type, itemsize
    int axis  # of an allgather; -1 to flatten

cdef struct Site:
    int64_t number  # its index, and above that a checksum of its call
    int users  # its handle, and the ops that are running it
    PyObject *owner
    WorkQueue *queue
    ReturnedCalls *returned
    PyObject *communicator
    Operation *model  # as prepared for the stand-ins
    Operation *gpu_model  # the same on the group's GPU, or NULL so far; see `gpu_model_of`
    bint needs_gpu  # its call names NCCL, and its model is not fit to run
    const tnt_description *description  # of those
    int size, kind  # of the group; of the leaves
    Placeholder *placeholders
    int axis_for_all  # TNT_FLATTENED or TNT_NO_AXIS; else each placeholder has its own
    bint is_message, sends
    int peer
    int64_t tag

cdef Site *acquire_site(int64_t number) noexcept nogil
cdef void release_site(Site *site) noexcept nogil
cdef int prepare_for_gpu(Site *site, int ordinal) except -1

cdef inline Operation *gpu_model_of(const Site *site) noexcept nogil:
    return <Operation *>tnt_load_long(<const int64_t *>&site.gpu_model)
