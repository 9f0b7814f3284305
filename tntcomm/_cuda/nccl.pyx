"""Collectives and messages between GPUs, through the NCCL library that is found at run time.

Calls come in *batches*. A batch is on its stream only once `is_ready` says so, and until then
nothing else may be put on that stream. Lengths are in bytes.
"""

from libc.string cimport strncpy
from posix.dlfcn cimport RTLD_LAZY, dlerror, dlopen

import os

cdef extern from "nccl_api.h" nogil:
    enum:
        TNT_NCCL_OLDEST, TNT_ncclSystemError, TNT_ncclInProgress
        TNT_ncclSum, TNT_ncclProd, TNT_ncclMax, TNT_ncclMin
        TNT_ncclInt8, TNT_ncclUint8, TNT_ncclInt32, TNT_ncclUint32, TNT_ncclInt64, TNT_ncclUint64
        TNT_ncclFloat16, TNT_ncclFloat32, TNT_ncclFloat64, TNT_ncclBfloat16
    ctypedef struct tnt_nccl_config:
        pass
    ctypedef struct tnt_nccl_api:
        int GetVersion(int *) nogil
        const char *GetErrorString(int) nogil
        const char *GetLastError(void *) nogil
        int GetUniqueId(tnt_nccl_id *) nogil
        int CommInitRankConfig(void **, int, tnt_nccl_id, int, tnt_nccl_config *) nogil
        int CommGetAsyncError(void *, int *) nogil
        int CommDestroy(void *) nogil
        int CommAbort(void *) nogil
        int GroupStart() nogil
        int GroupEnd() nogil
        int AllReduce(const void *, void *, size_t, int, int, void *, void *) nogil
        int Reduce(const void *, void *, size_t, int, int, int, void *, void *) nogil
        int ReduceScatter(const void *, void *, size_t, int, int, void *, void *) nogil
        int Broadcast(const void *, void *, size_t, int, int, void *, void *) nogil
        int AllGather(const void *, void *, size_t, int, void *, void *) nogil
        int Send(const void *, size_t, int, int, void *, void *) nogil
        int Recv(void *, size_t, int, int, void *, void *) nogil
    tnt_nccl_config tnt_new_nccl_config(int blocking)
    const char *tnt_find_nccl(tnt_nccl_api *api, void *library)

cdef tnt_nccl_api api
cdef int version = 0


def bind(path):
    """Use the library at `path`, or raise OSError. Return its version."""
    global version
    cdef int found = 0
    cdef void *library = dlopen(os.fsencode(path), RTLD_LAZY)
    if library == NULL:
        raise OSError(os.fsdecode(dlerror()))
    if tnt_find_nccl(&api, library) != NULL or api.GetVersion(&found) or found < TNT_NCCL_OLDEST:
        raise OSError(f"{path} is older than NCCL 2.{TNT_NCCL_OLDEST // 100 % 100}")
    version = found
    return version


cdef int nccl_version() noexcept nogil:
    """0 if there is no library."""
    return version


cdef int _type_code(tnt_type type) noexcept nogil:
    if type == TNT_BOOL or type == TNT_UINT8:
        return TNT_ncclUint8
    if type == TNT_INT8:
        return TNT_ncclInt8
    if type == TNT_INT32 or type == TNT_UINT32:
        return TNT_ncclInt32 if type == TNT_INT32 else TNT_ncclUint32
    if type == TNT_INT64 or type == TNT_UINT64:
        return TNT_ncclInt64 if type == TNT_INT64 else TNT_ncclUint64
    if type == TNT_FLOAT16 or type == TNT_BFLOAT16:
        return TNT_ncclFloat16 if type == TNT_FLOAT16 else TNT_ncclBfloat16
    if type == TNT_FLOAT32 or type == TNT_FLOAT64:
        return TNT_ncclFloat32 if type == TNT_FLOAT32 else TNT_ncclFloat64
    return -1


cdef int _op_code(tnt_type type, tnt_op op) noexcept nogil:
    if type == TNT_BOOL and op != TNT_BITXOR:
        return TNT_ncclMin if op in (TNT_MIN, TNT_AND, TNT_BITAND) else TNT_ncclMax
    if op == TNT_SUM or op == TNT_MEAN:
        return TNT_ncclSum
    if tnt_part_type(type) != type:
        return -1
    if op == TNT_MIN or op == TNT_MAX:
        return TNT_ncclMin if op == TNT_MIN else TNT_ncclMax
    return TNT_ncclProd if op == TNT_PROD else -1


cdef bint nccl_reduces(tnt_type type, tnt_op op) noexcept nogil:
    """Bools pass for bytes, and complex numbers add as pairs of reals."""
    return _type_code(tnt_part_type(type)) >= 0 and _op_code(type, op) >= 0


cdef void _check(Nccl *nccl, int code) noexcept nogil:
    if code and code != TNT_ncclInProgress and not nccl.error:
        nccl.error = code
        strncpy(nccl.detail, api.GetLastError(NULL), sizeof(nccl.detail) - 1)


cdef str explain_nccl(const Nccl *nccl):
    error = api.GetErrorString(nccl.error).decode(errors="replace")
    detail = (<const char *>nccl.detail).decode(errors="replace").strip()
    return f"NCCL reported: {error}" + (f" ({detail})" if detail else "")


cdef void make_id(Nccl *nccl, tnt_nccl_id *id) noexcept nogil:
    _check(nccl, api.GetUniqueId(id))


cdef void connect(
    Nccl *nccl, const tnt_nccl_id *id, int rank, int size, bint blocks
) noexcept nogil:
    """Connect the current GPU; `is_ready` tells when it is done. `blocks` is NCCL's mode."""
    cdef tnt_nccl_config config = tnt_new_nccl_config(blocks)
    _check(nccl, api.CommInitRankConfig(&nccl.comm, size, id[0], rank, &config))


cdef bint is_ready(Nccl *nccl) noexcept nogil:
    """Also learns of errors in work that is already on the stream."""
    cdef int state = 0
    if nccl.comm != NULL and not nccl.error:
        _check(nccl, api.CommGetAsyncError(nccl.comm, &state))
        _check(nccl, state)
    return not (state or nccl.error)


cdef void destroy(void *comm) noexcept nogil:
    """Send off what finished kernels left in NCCL's buffers. It may wait for the peers to do so."""
    api.CommDestroy(comm)


cdef void abort(void *comm) noexcept nogil:
    """Stop the communicator's kernels. It may wait for the GPU's other work."""
    api.CommAbort(comm)


cdef void _add(Nccl *nccl, NcclCall call) noexcept nogil:
    nccl.calls = <NcclCall *>tnt_grow(nccl.calls, &nccl.capacity, nccl.count, sizeof(NcclCall))
    if nccl.count == nccl.capacity:
        nccl.error = nccl.error or TNT_ncclSystemError
        return
    nccl.calls[nccl.count] = call
    nccl.count += call.count > 0


cdef void add_reduction(
    Nccl *nccl, NcclFunction function, const char *source, char *target, size_t length,
    tnt_type type, tnt_op op, int root,
) noexcept nogil:
    """The caller divides a mean, because ncclAvg multiplies by 1/n rounded to the data's type."""
    cdef tnt_type part = tnt_part_type(type)
    _add(nccl, NcclCall(
        function, source, target, length // tnt_type_bytes(part), _type_code(part),
        _op_code(type, op), root,
    ))


cdef void add_transfer(
    Nccl *nccl, NcclFunction function, const char *source, char *target, size_t length, int peer
) noexcept nogil:
    _add(nccl, NcclCall(function, source, target, length, TNT_ncclUint8, 0, peer))


cdef uint64_t hash_connections(const Nccl *nccl) noexcept nogil:
    """Batches that have the same hash need the same connections. It is never 0.

    NCCL connects for an algorithm when it first picks it, which may depend on all arguments.
    """
    cdef uint64_t mixed = 0
    cdef const NcclCall *call
    cdef size_t index
    for index in range(nccl.count):
        call = &nccl.calls[index]
        mixed = tnt_mix(mixed, <uint64_t>call.peer << 8 | call.function)
        if call.function in (NCCL_ALLREDUCE, NCCL_REDUCE_SCATTER, NCCL_ALLGATHER):
            mixed = tnt_mix(mixed, call.count << 16 | call.type << 8 | call.op)
    return mixed | 1


cdef int _call(const NcclCall *call, void *comm, void *stream) noexcept nogil:
    cdef const char *source = call.source
    cdef char *target = call.target
    if call.function == NCCL_ALLREDUCE:
        return api.AllReduce(source, target, call.count, call.type, call.op, comm, stream)
    if call.function == NCCL_REDUCE:
        return api.Reduce(source, target, call.count, call.type, call.op, call.peer, comm, stream)
    if call.function == NCCL_REDUCE_SCATTER:
        return api.ReduceScatter(source, target, call.count, call.type, call.op, comm, stream)
    if call.function == NCCL_BROADCAST:
        return api.Broadcast(source, target, call.count, call.type, call.peer, comm, stream)
    if call.function == NCCL_ALLGATHER:
        return api.AllGather(source, target, call.count, call.type, comm, stream)
    if call.function == NCCL_SEND:
        return api.Send(source, call.count, call.type, call.peer, comm, stream)
    return api.Recv(target, call.count, call.type, call.peer, comm, stream)


cdef void run_batch(Nccl *nccl) noexcept nogil:
    cdef size_t index
    _check(nccl, api.GroupStart())
    for index in range(nccl.count):
        _check(nccl, _call(&nccl.calls[index], nccl.comm, nccl.stream))
    _check(nccl, api.GroupEnd())
    nccl.count = 0
