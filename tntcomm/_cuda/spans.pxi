# A span's moves to and from a wire buffer.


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
    if is_own and transfer.collective != TNT_ALLREDUCE:
        wire = span.input
    add_move(
        stream, span.output, <tnt_type>span.output_type, wire, <tnt_type>span.wire_type,
        span.bytes // tnt_type_bytes(<tnt_type>span.wire_type), divisor,
    )
