# Decides, once for a group, whether its ranks can use NCCL together, and under which id.


cdef NcclCheck _compare(const RankInfo *infos, int size) noexcept nogil:
    cdef int rank, other
    for rank in range(size):
        if not infos[rank].nccl_version:
            return NcclCheck(LACKS_NCCL, rank, rank)
    for rank in range(size):
        if infos[rank].nccl_version != infos[0].nccl_version:
            return NcclCheck(OTHER_NCCL, 0, rank)
        for other in range(rank):
            if infos[other].gpu == infos[rank].gpu:
                return NcclCheck(SHARES_GPU, other, rank)
    return NcclCheck(NO_OBSTACLE, 0, 0)


cdef bint _write_info(NcclInit *init, const Gpu *gpu, int rank, int size) noexcept nogil:
    init.infos = <RankInfo *>calloc(size, sizeof(RankInfo))
    if init.infos == NULL:
        return False
    init.infos[rank].gpu, init.infos[rank].nccl_version = gpu.identity, nccl_version()
    return True


cdef tnt_progress advance_nccl_init(
    NcclInit *init, Nccl *nccl, const Gpu *gpu, int rank, int size
) noexcept nogil:
    """After TNT_MOVED the host must gather `infos`. TNT_FAILED says that it has no memory."""
    if init.stage == UNASKED:
        init.stage = COMPARING
        return TNT_MOVED if _write_info(init, gpu, rank, size) else TNT_FAILED
    if init.stage == COMPARING:
        init.nccl_check = _compare(init.infos, size)
        # The id comes second, because making one starts a server.
        if init.nccl_check.obstacle == NO_OBSTACLE:
            init.stage = SHARING_ID
            if rank == 0:
                make_id(nccl, &init.infos[0].id)
            return TNT_MOVED
    init.id = init.infos[0].id
    free(init.infos)
    init.infos, init.stage = NULL, DECIDED
    return TNT_DONE
