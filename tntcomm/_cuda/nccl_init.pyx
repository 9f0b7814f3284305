"""Decides, once for a group, whether its ranks can use NCCL together, and under which id."""

from libc.stdlib cimport calloc, free

from tntcomm._cuda.nccl cimport make_id, nccl_version
from tntcomm._cuda.stream_sync cimport LACKS_NCCL, NO_OBSTACLE, OTHER_NCCL, SHARES_GPU
from tntcomm._native cimport TNT_DONE, TNT_FAILED, TNT_MOVED


cdef Refusal _compare(const Card *cards, int size) noexcept nogil:
    cdef int rank, other
    for rank in range(size):
        if not cards[rank].nccl_version:
            return Refusal(LACKS_NCCL, rank, rank)
    for rank in range(size):
        if cards[rank].nccl_version != cards[0].nccl_version:
            return Refusal(OTHER_NCCL, 0, rank)
        for other in range(rank):
            if cards[other].gpu == cards[rank].gpu:
                return Refusal(SHARES_GPU, other, rank)
    return Refusal(NO_OBSTACLE, 0, 0)


cdef bint _write_card(Joining *joining, const Gpu *gpu, int rank, int size) noexcept nogil:
    joining.cards = <Card *>calloc(size, sizeof(Card))
    if joining.cards == NULL:
        return False
    joining.cards[rank].gpu, joining.cards[rank].nccl_version = gpu.identity, nccl_version()
    return True


cdef tnt_progress advance_joining(
    Joining *joining, Nccl *nccl, const Gpu *gpu, int rank, int size
) noexcept nogil:
    """After TNT_MOVED the host must gather the cards. TNT_FAILED says that it has no memory."""
    if joining.stage == UNASKED:
        joining.stage = COMPARING
        return TNT_MOVED if _write_card(joining, gpu, rank, size) else TNT_FAILED
    if joining.stage == COMPARING:
        joining.refusal = _compare(joining.cards, size)
        # The id comes second, because making one starts a server.
        if joining.refusal.obstacle == NO_OBSTACLE:
            joining.stage = SHARING_ID
            if rank == 0:
                make_id(nccl, &joining.cards[0].id)
            return TNT_MOVED
    joining.id = joining.cards[0].id
    free(joining.cards)
    joining.cards, joining.stage = NULL, DECIDED
    return TNT_DONE
