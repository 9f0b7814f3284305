# Finds out, once for a device, whether its ranks share a GPU or can use NCCL, and under which id.

cdef enum:
    # Each communicator holds much of the GPU's memory, and a server may hear from every rank.
    MOST_COMMS_FOR_MESSAGES = 16

cdef int comms_for_messages = 0


cdef inline bint _is_for_messages(const Device *device) noexcept nogil:
    return device.order > 0


cdef NcclCheck _find_obstacle(const RankInfo *infos, int size) noexcept nogil:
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


cdef tnt_progress _ask(Device *device) noexcept nogil:
    cdef Survey *survey = &device.survey
    survey.infos = <RankInfo *>calloc(device.size, sizeof(RankInfo))
    if survey.infos == NULL:
        return TNT_FAILED
    survey.step, survey.infos[device.rank].gpu = COMPARING_GPUS, device.stream.gpu.identity
    if not _is_for_messages(device) or tnt_load(&comms_for_messages) < MOST_COMMS_FOR_MESSAGES:
        survey.infos[device.rank].nccl_version = nccl_version()
    return gather_on_host(device, survey.infos, sizeof(RankInfo))


cdef tnt_progress _share_id(Device *device) noexcept nogil:
    """The id comes second, because making one starts a server."""
    if device.rank == 0:
        if not try_lock_nccl():
            return TNT_WAITING
        make_id(&device.launch.nccl, &device.survey.infos[0].id)
        unlock_nccl()
    device.survey.step = SHARING_ID
    tnt_add(&comms_for_messages, _is_for_messages(device))
    return gather_on_host(device, device.survey.infos, sizeof(RankInfo))


cdef tnt_progress advance_survey(Device *device) noexcept nogil:
    cdef Survey *survey = &device.survey
    cdef int rank
    if survey.step == UNASKED:
        return _ask(device)
    if survey.step == COMPARING_GPUS:
        survey.nccl_check, survey.is_one_gpu = _find_obstacle(survey.infos, device.size), True
        for rank in range(device.size):
            survey.is_one_gpu &= survey.infos[rank].gpu == survey.infos[0].gpu
        if survey.nccl_check.obstacle == NO_OBSTACLE:
            return _share_id(device)
    if survey.step != SURVEYED:
        survey.id = survey.infos[0].id
        free(survey.infos)
        survey.infos, survey.step = NULL, SURVEYED
    return TNT_DONE


cdef void forget_survey(const Device *device) noexcept nogil:
    if device.survey.step >= SHARING_ID and device.survey.nccl_check.obstacle == NO_OBSTACLE:
        tnt_add(&comms_for_messages, -<int>_is_for_messages(device))
