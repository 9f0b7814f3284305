# The buffers that this process exports by CUDA IPC, and the peers' that it has mapped.
#
# CUDA forbids freeing a buffer that a peer has mapped, and a peer that is stopped never unmaps it.
# So none is ever freed. All groups borrow from one stock, each for the length of a transfer. A
# buffer begins with its id, which a peer reads to test its mapping.

cdef enum:
    IPC_HEAD_BYTES = 256
    SMALLEST_IPC_BYTES = 4 * 1024 * 1024

cdef int ipc_lock = 0
cdef IpcBuffer *idle_buffers = NULL
cdef IpcBuffer *mapped_buffers = NULL


cdef void _list_buffer(IpcBuffer **first, IpcBuffer *buffer) noexcept nogil:
    tnt_lock(&ipc_lock)
    buffer.next, first[0] = first[0], buffer
    tnt_unlock(&ipc_lock)


cdef IpcBuffer *_take_idle(const Gpu *gpu, size_t length) noexcept nogil:
    cdef IpcBuffer **link = &idle_buffers
    tnt_lock(&ipc_lock)
    while link[0] != NULL and (link[0].gpu != gpu or link[0].bytes < length):
        link = &link[0].next
    cdef IpcBuffer *buffer = link[0]
    if buffer != NULL:
        link[0] = buffer.next
    tnt_unlock(&ipc_lock)
    return buffer


cdef IpcVerdict _export(IpcBuffer *buffer, Stream *stream, size_t length) noexcept nogil:
    buffer.gpu, buffer.bytes = stream.gpu, SMALLEST_IPC_BYTES
    while buffer.bytes < length:  # in long strides, as the smaller ones stay
        buffer.bytes *= 4
    cdef int error = cu.MemAlloc(&buffer.memory, IPC_HEAD_BYTES + buffer.bytes)
    if error == TNT_CUDA_ERROR_OUT_OF_MEMORY:
        return LACKS_MEMORY
    if error:
        return NEVER_WORKS
    if cu.IpcGetMemHandle(&buffer.handle, buffer.memory):
        cu.MemFree(buffer.memory)
        return NEVER_WORKS
    buffer.id = 1 | tnt_mix_words(
        tnt_now(), <uint64_t *>&buffer.handle, sizeof(buffer.handle) // sizeof(uint64_t)
    )
    note(stream, cu.MemcpyHtoDAsync(buffer.memory, &buffer.id, sizeof(uint64_t), stream.handle))
    return WORKS


cdef IpcVerdict borrow_buffer(IpcBuffer **lent, Stream *stream, size_t length) noexcept nogil:
    """It is ready once the stream gets here. Never return one that a peer may still read."""
    lent[0] = _take_idle(stream.gpu, length)
    if lent[0] != NULL:
        return WORKS
    lent[0] = <IpcBuffer *>calloc(1, sizeof(IpcBuffer))
    cdef IpcVerdict verdict = LACKS_MEMORY if lent[0] == NULL else _export(lent[0], stream, length)
    if verdict != WORKS:
        free(lent[0])
        lent[0] = NULL
    return verdict


cdef void return_buffer(IpcBuffer **lent) noexcept nogil:
    if lent[0] != NULL:
        _list_buffer(&idle_buffers, lent[0])
    lent[0] = NULL


cdef const char *map_buffer(const Gpu *gpu, const IpcOffer *offer, bint *is_new) noexcept nogil:
    """Return its address in this process, or NULL if CUDA refuses."""
    tnt_lock(&ipc_lock)
    cdef IpcBuffer *buffer = mapped_buffers
    while buffer != NULL and (buffer.id != offer.id or buffer.gpu != gpu):
        buffer = buffer.next
    tnt_unlock(&ipc_lock)
    is_new[0] = buffer == NULL
    if buffer != NULL:
        return buffer.memory
    buffer = <IpcBuffer *>calloc(1, sizeof(IpcBuffer))
    if buffer == NULL or cu.IpcOpenMemHandle(
        &buffer.memory, offer.handle, TNT_CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    ):
        free(buffer)
        return NULL
    buffer.gpu, buffer.id = gpu, offer.id
    _list_buffer(&mapped_buffers, buffer)
    return buffer.memory
