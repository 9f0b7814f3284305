from libc.stdint cimport uint64_t

from tntcomm._cuda.driver cimport Gpu
from tntcomm._cuda.nccl cimport Nccl, tnt_nccl_id
from tntcomm._cuda.stream_sync cimport NcclCheck
from tntcomm._native cimport tnt_progress

cdef enum InitStage:
    UNASKED, COMPARING, SHARING_ID, DECIDED

# What a rank tells the others before they use NCCL together.
cdef struct RankInfo:
    uint64_t gpu
    uint64_t nccl_version
    tnt_nccl_id id

cdef struct NcclInit:
    InitStage stage
    NcclCheck nccl_check  # once decided
    tnt_nccl_id id  # of the group's communicator, unless refused
    RankInfo *infos  # by rank

cdef tnt_progress advance_nccl_init(
    NcclInit *init, Nccl *nccl, const Gpu *gpu, int rank, int size
) noexcept nogil
