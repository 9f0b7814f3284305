# What the paths do alike with spans.


cdef inline void pack_span(
    Stream *stream, const tnt_span *span, char *wire, float divisor
) noexcept nogil:
    add_move(
        stream, wire, <tnt_type>span.wire_type, span.input, <tnt_type>span.input_type,
        span.bytes // tnt_type_bytes(<tnt_type>span.wire_type), divisor,
    )


cdef inline void unpack_span(
    Stream *stream, const tnt_transfer *transfer, const tnt_span *span, const char *wire,
    bint is_own, float divisor,
) noexcept nogil:
    """A rank's own data that is only moved comes straight from its input."""
    if is_own and not tnt_traits(transfer.collective).reduces:
        wire = span.input
    add_move(
        stream, span.output, <tnt_type>span.output_type, wire, <tnt_type>span.wire_type,
        span.bytes // tnt_type_bytes(<tnt_type>span.wire_type), divisor,
    )


cdef tnt_transfer with_parts(const tnt_transfer *whole, tnt_layout *parts, int rank) noexcept nogil:
    """Return the same call on other data. If its input is cut, the caller must set `longest`."""
    cdef const tnt_collective_traits *traits = tnt_traits(whole.collective)
    cdef tnt_transfer transfer = whole[0]
    transfer.layout = parts[rank if traits.gathers or traits.cuts else 0]
    transfer.parts, transfer.longest = parts if traits.gathers or traits.cuts else NULL, 0
    # The tree would cut the result from `layout`, which is no longer the whole input.
    transfer.may_regroup &= not traits.cuts
    return transfer
