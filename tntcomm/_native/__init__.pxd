# The C library's declarations, which modules take whole, as C includes a header. The headers hold
# the documentation.

from libc.stdint cimport int64_t, intptr_t, uint8_t, uint32_t, uint64_t

cdef extern from "types.h" nogil:
    ctypedef enum tnt_type:
        TNT_BOOL, TNT_INT8, TNT_UINT8, TNT_INT16, TNT_UINT16, TNT_INT32, TNT_UINT32
        TNT_INT64, TNT_UINT64, TNT_FLOAT16, TNT_BFLOAT16, TNT_FLOAT32, TNT_FLOAT64
        TNT_COMPLEX64, TNT_COMPLEX128, TNT_OPAQUE, TNT_TYPE_COUNT
    ctypedef enum tnt_op:
        TNT_SUM, TNT_MEAN, TNT_PROD, TNT_MIN, TNT_MAX, TNT_AND, TNT_OR
        TNT_BITAND, TNT_BITOR, TNT_BITXOR, TNT_OP_COUNT
    ctypedef enum tnt_collective:
        TNT_ALLREDUCE, TNT_BROADCAST, TNT_ALLGATHER, TNT_BARRIER
        TNT_REDUCE, TNT_GATHER, TNT_REDUCE_SCATTER, TNT_SCATTER, TNT_ALLTOALL
        TNT_SCAN, TNT_EXCLUSIVE_SCAN, TNT_COLLECTIVE_COUNT
    ctypedef enum tnt_progress:
        TNT_WAITING, TNT_MOVED, TNT_DONE, TNT_FAILED
    enum:
        TNT_LINE, TNT_APART
    ctypedef struct tnt_collective_traits:
        bint reduces, from_root, to_root, gathers, cuts, exchanges, is_prefix, is_core
    const tnt_collective_traits *tnt_traits(tnt_collective collective)
    bint tnt_is_integer(tnt_type type)
    size_t tnt_type_bytes(tnt_type type)
    size_t tnt_alignment(size_t itemsize)
    tnt_type tnt_part_type(tnt_type type)
    tnt_op tnt_step_op(tnt_op op, tnt_type type, int summed, int size)
    size_t tnt_divide_up(size_t a, size_t b)
    size_t tnt_round_up(size_t a, size_t b)

cdef extern from "kernels.h" nogil:
    ctypedef struct tnt_kernels:
        const char *name
    const tnt_kernels *tnt_best_kernels
    bint tnt_has_kernel(tnt_type type, tnt_op op)

cdef extern from "view.h" nogil:
    enum:
        TNT_MOST_AXES
    ctypedef enum tnt_order:
        TNT_ROWS_FIRST, TNT_C_ORDER, TNT_FORTRAN_ORDER
    ctypedef struct tnt_view:
        pass
    void tnt_make_dense(tnt_view *view, intptr_t rows)
    void tnt_set_view(
        tnt_view *view, size_t itemsize, int ndim, const intptr_t *shape, const intptr_t *strides,
        int axis, bint is_fortran,
    )

cdef extern from "layout.h" nogil:
    ctypedef struct tnt_span:
        const char *input
        char *output
        size_t offset, bytes
        uint8_t input_type, wire_type, output_type
        bint on_gpu
        uint8_t integer
        tnt_view *views[2]
    ctypedef struct tnt_layout:
        tnt_span *spans
        size_t count, bytes, block
    ctypedef struct tnt_range:
        size_t begin, end
    ctypedef enum tnt_side:
        TNT_INPUT, TNT_OUTPUT
    ctypedef struct tnt_operands:
        tnt_op op
        const char **wires
        int count
        tnt_side side
        int first_weight, other_weight, size
        bint to_output
        char *to_wire
    tnt_span *tnt_append_span(tnt_layout *layout, size_t bytes, size_t alignment)
    void tnt_set_order(const tnt_layout *layout, tnt_order order)
    bint tnt_is_strided(const tnt_layout *layout, tnt_side side)
    tnt_range tnt_piece(tnt_range whole, size_t bytes, size_t index)
    tnt_range tnt_share(tnt_range whole, size_t count, size_t index)
    ctypedef enum tnt_bypass:
        TNT_CACHED, TNT_BYPASS_WIRE
    void tnt_pack_with(const tnt_layout *, tnt_side, tnt_range part, char *wire, tnt_bypass)
    void tnt_unpack_with(const tnt_layout *, tnt_range part, const char *wire, tnt_bypass)
    void tnt_pack(const tnt_layout *layout, tnt_side side, tnt_range part, char *wire)
    void tnt_unpack(const tnt_layout *layout, tnt_range part, const char *wire)
    void tnt_copy_input(const tnt_layout *layout, tnt_range part)
    void tnt_reduce(const tnt_layout *layout, tnt_range part, const tnt_operands *operands)
    void tnt_write_identity(char *element, tnt_type type, tnt_op op)
    void tnt_clip(const tnt_layout *layout, tnt_side side, tnt_range part, tnt_layout *clipped)
    char *tnt_in_place(const tnt_layout *layout, tnt_side side, tnt_range part)

cdef extern from "pool.h" nogil:
    enum:
        TNT_SMALLEST_POOLED_BYTES
    char *tnt_allocate_result(size_t bytes)
    void tnt_free_result(void *memory, size_t bytes)
    void tnt_empty_pool()
    void *tnt_reserve(void *memory, size_t *capacity, size_t bytes)
    void *tnt_grow(void *items, size_t *capacity, size_t count, size_t item_bytes)

cdef extern from "transfer.h" nogil:
    enum:
        TNT_MISMATCH, TNT_NEEDS_FORM, TNT_UNEVEN, TNT_ON_GPU, TNT_INSISTS, TNT_GUESSED_BYTES
        TNT_GPU_ALIGNMENT, TNT_LARGE_INTEGER, TNT_MIXED_ORDERS, TNT_HAS_SEQUEL
    ctypedef struct tnt_header:
        uint64_t call, form, lengths
        uint32_t flags, order
    ctypedef struct tnt_transfer:
        tnt_collective collective
        tnt_op op
        int root
        tnt_layout layout
        tnt_layout *parts
        size_t longest
        int summands
        bint is_borrowed, may_regroup
    ctypedef struct tnt_extent:
        int64_t rows, row_bytes, capacity
        size_t alignment
        bint fixed, allocated
    void tnt_merge_header(tnt_header *into, const tnt_header *other)
    tnt_layout tnt_part(const tnt_transfer *transfer, int rank)
    int tnt_blocks(const tnt_transfer *transfer, int size)
    int tnt_count_parts(const tnt_transfer *transfer, int size)
    bint tnt_gives_part(const tnt_transfer *transfer, int rank, int size, int index)
    bint tnt_takes_part(const tnt_transfer *transfer, int rank, int size, int index)
    int tnt_index_from(const tnt_transfer *transfer, int rank, int size, int source)
    int tnt_count_operands(const tnt_transfer *transfer, int rank, int size)
    tnt_span tnt_span_of(const tnt_transfer *transfer, int index, size_t leaf)
    tnt_layout *tnt_new_parts(int count, size_t spans)
    size_t tnt_longest(const tnt_transfer *transfer, int size)

cdef extern from "integers.h" nogil:
    enum:
        TNT_UNWATCHED, TNT_MAY_WRAP, TNT_EXACT, TNT_OVERFLOWED
    ctypedef struct tnt_integer:
        int64_t value, is_exact
    tnt_integer tnt_read_integer(const tnt_span *span, tnt_op op)
    bint tnt_is_large_integer(const tnt_span *span, tnt_op op, int size)
    bint tnt_overflows(const tnt_transfer *, const tnt_integer *, size_t stride, int size)

cdef extern from "parts.h" nogil:
    ctypedef struct tnt_leaf_rows:
        int64_t rows, out_rows
    ctypedef struct tnt_peer_rows:
        int64_t rows, most_rows, shared_rows
        uint32_t has_out, requires_even
    int64_t tnt_share_of_rows(int64_t rows, int size, int rank)
    bint tnt_join_parts(tnt_transfer *, const tnt_extent *, const tnt_leaf_rows *, int size)
    bint tnt_cut_parts(tnt_transfer *, const tnt_extent *, const int64_t *, int rank, int size)
    bint tnt_exchange_parts(tnt_transfer *, const tnt_extent *, const tnt_peer_rows *, int, int)

cdef extern from "queue.h" nogil:
    ctypedef struct tnt_node:
        pass
    ctypedef struct tnt_queue:
        tnt_node *first
        tnt_node *last
    void tnt_push(tnt_queue *queue, void *item)
    void tnt_push_front(tnt_queue *queue, void *item)
    void *tnt_after(const tnt_queue *queue, void *earlier)
    void *tnt_take_after(tnt_queue *queue, void *earlier)
    void *tnt_pop(tnt_queue *queue)

cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t *, const void *, void *(*)(void *) noexcept nogil, void *)
    int pthread_join(pthread_t, void **)
    int pthread_detach(pthread_t)
    pthread_t pthread_self()

cdef extern from "partials.h" nogil:
    enum:
        TNT_TREE_BYTES

cdef extern from "shared.h" nogil:
    enum:
        TNT_MOST_FLAT_RANKS
    enum:
        TNT_NOTE_BYTES
    ctypedef void (*tnt_merge)(void *, char *, int, const char *, int) noexcept nogil
    ctypedef struct tnt_shared:
        tnt_header *header  # until the ranks have agreed
        char *segment
        int rank, size
        bint may_use_cma
        uint64_t direct_count "direct.count"
    size_t tnt_shared_bytes(int size)
    void tnt_shared_open(tnt_shared *shared, char *segment, int rank, int size, bint oversubscribed)
    void tnt_shared_clear(char *segment, int size)
    void tnt_shared_begin(tnt_shared *shared, const tnt_transfer *transfer, tnt_header *header)
    tnt_progress tnt_shared_advance(tnt_shared *shared)
    void tnt_shared_abandon(tnt_shared *shared)
    char *tnt_shared_next_note(const tnt_shared *shared)
    const char *tnt_shared_note(const tnt_shared *shared, int rank)
    bint tnt_shared_may_resume(const tnt_shared *shared)
    void tnt_shared_resume(tnt_shared *shared, const tnt_transfer *transfer)
    char *tnt_shared_next_slot(const tnt_shared *shared)
    void tnt_shared_post(tnt_shared *shared, tnt_merge merge, void *context)
    bint tnt_shared_have_arrived(tnt_shared *shared)
    const char *tnt_shared_first_slot(const tnt_shared *shared, tnt_merge merge, void *context)
    void tnt_shared_sleep(tnt_shared *shared, int64_t nanoseconds)
    void tnt_shared_wake(const tnt_shared *shared)
    bint tnt_shared_is_missing(const tnt_shared *shared, int rank)

cdef extern from "allocation.h" nogil:
    enum:
        TNT_HUGE_PAGE_BYTES
    ctypedef struct tnt_allocation:
        char *own
        size_t own_bytes
    tnt_allocation *tnt_map_allocation(
        int descriptor, uint64_t id, size_t whole_bytes, size_t own_offset, size_t own_bytes,
        bint may_detach,
    )
    void tnt_release_allocation(tnt_allocation *allocation)
    int tnt_reserve_pages(const tnt_allocation *, int descriptor, size_t offset, size_t bytes)
    void tnt_seal_allocation(tnt_allocation *allocation, bint stays_writable)
    bint tnt_is_sealed(const char *address)

cdef extern from "wait.h" nogil:
    ctypedef struct tnt_doorbell:
        pass
    ctypedef enum tnt_wait_policy:
        TNT_OWN_CORE, TNT_OVERSUBSCRIBED, TNT_BACKGROUND
    enum:
        TNT_MANY_POLLS
    ctypedef struct tnt_backoff:
        unsigned polls
        int64_t since
    int64_t tnt_now()
    uint32_t tnt_listen(tnt_doorbell *doorbell)
    void tnt_sleep(tnt_doorbell *doorbell, uint32_t heard, int64_t nanoseconds)
    void tnt_ring(tnt_doorbell *doorbell)
    int64_t tnt_back_off(tnt_backoff *backoff, tnt_wait_policy policy, bint has_doorbell)
    void tnt_enter_background()
    bint tnt_is_in_background()
    void tnt_pause()
    void tnt_nap(int64_t nanoseconds)
    int tnt_load(const int *word)
    void tnt_store(int *word, int value)
    int64_t tnt_load_long(const int64_t *word)
    void tnt_store_long(int64_t *word, int64_t value)
    int tnt_add(int *word, int value)
    bint tnt_try_lock(int *lock)
    void tnt_lock(int *lock)
    void tnt_unlock(int *lock)

cdef extern from "channel.h" nogil:
    ctypedef struct tnt_mailbox:
        tnt_doorbell doorbell
        int is_closed
    ctypedef struct tnt_mailboxes:
        char *memory
        int rank, size
    ctypedef struct tnt_frame:
        unsigned kind, bytes
    ctypedef struct tnt_channel:
        char *ring
        tnt_mailbox *peer
        size_t bytes, position
    size_t tnt_mailboxes_bytes(int size)
    size_t tnt_channels_bytes(int size)
    tnt_mailbox *tnt_own_mailbox(const tnt_mailboxes *mailboxes)
    enum:
        TNT_NO_BUFFER, TNT_NO_MEMORY
    ctypedef struct tnt_stock:
        size_t buffer_bytes
    void tnt_open_stock(const tnt_mailboxes *mailboxes, int peer, tnt_stock *stock)
    int tnt_take_buffer(tnt_stock *stock, tnt_channel *outgoing)
    void tnt_keep_buffer(tnt_stock *stock, tnt_channel *incoming, int number)
    char *tnt_buffer(const tnt_stock *stock, int number)
    void tnt_clear_mailboxes(const tnt_mailboxes *mailboxes)
    bint tnt_open_writer(const tnt_mailboxes *mailboxes, int peer, tnt_channel *channel)
    bint tnt_open_reader(const tnt_mailboxes *mailboxes, int peer, tnt_channel *channel)
    int tnt_next_writer(const tnt_mailboxes *mailboxes, int first)
    size_t tnt_longest_payload(const tnt_channel *channel)
    char *tnt_reserve_frame(tnt_channel *channel, size_t bytes)
    void tnt_commit_frame(tnt_channel *channel, unsigned kind, size_t bytes)
    const tnt_frame *tnt_next_frame(tnt_channel *channel)
    void tnt_consume_frame(tnt_channel *channel, const tnt_frame *frame)
    void tnt_count_queued_message(tnt_channel *channel)
    int64_t tnt_queued_messages(const tnt_channel *channel)
    void tnt_end_writing(tnt_channel *channel)
    bint tnt_has_writer_ended(const tnt_channel *channel)

cdef extern from "keyed_queues.h" nogil:
    ctypedef struct tnt_keyed_queues:
        size_t count
    bint tnt_push_keyed(tnt_keyed_queues *, int rank, int64_t number, void *item, bint to_front)
    void *tnt_first_keyed(const tnt_keyed_queues *table, int rank, int64_t number)
    void *tnt_pop_keyed(tnt_keyed_queues *table, int rank, int64_t number)
    tnt_queue tnt_clear_keyed(tnt_keyed_queues *table)

cdef extern from "cma.h" nogil:
    ctypedef struct tnt_cma_descriptor:
        bint is_refused
    size_t tnt_cma_descriptor_bytes(const tnt_layout *layout)
    void tnt_cma_describe(tnt_cma_descriptor *, size_t capacity, const tnt_layout *, tnt_range)
    bint tnt_cma_can_read(const tnt_cma_descriptor *descriptor)
    bint tnt_cma_read(const tnt_cma_descriptor *, size_t begin, const tnt_layout *, tnt_range)

cdef extern from "tuner.h" nogil:
    enum:
        TNT_BY_CMA, TNT_SMALLEST_TUNED_BYTES, TNT_TUNED_SIZES
    ctypedef struct tnt_tuner:
        pass
    size_t tnt_size_class(size_t bytes)
    unsigned tnt_ways_for(size_t bytes, bint may_use_cma)
    unsigned tnt_next_way(const tnt_tuner *tuner, unsigned ways)
    int64_t tnt_with_reader(unsigned way, int64_t nanoseconds)
    void tnt_note_time(tnt_tuner *, unsigned ways, unsigned way, int64_t nanoseconds, size_t bytes)

cdef extern from "description.h" nogil:
    ctypedef struct tnt_description:
        uint64_t *words
        size_t count
        bint out_of_memory
        uint64_t structure, contents, lengths
    enum:
        TNT_INLINE_WORDS, TNT_NONE_TAG, TNT_ARRAY_TAG, TNT_FLATTENED, TNT_NO_AXIS
        TNT_IS_ON_GPU, TNT_IS_FORTRAN
    void tnt_begin_description(tnt_description *description)
    void tnt_hash(const tnt_description *description, uint64_t *signature, size_t start)
    void tnt_describe_none(tnt_description *description)
    void tnt_describe_array(
        tnt_description *description, tnt_type type, unsigned kind, int ndim,
        const intptr_t *shape, int axis,
    )
    void tnt_describe_on_gpu(tnt_description *description, size_t leaf)
    uint64_t tnt_form(const tnt_description *description)
    uint64_t tnt_mix(uint64_t signature, uint64_t word)
    uint64_t tnt_mix_words(uint64_t signature, const uint64_t *words, size_t count)
    void tnt_write_word(tnt_description *description, uint64_t word)
    void tnt_write_bytes(tnt_description *description, const char *bytes, size_t length)
    void tnt_free_description(tnt_description *description)

cdef extern from "table.h" nogil:
    enum:
        TNT_TABLE_VERSION
    ctypedef struct tnt_leaf:
        const void *input
        void *output
        const int64_t *shape
        int ndim
        int64_t rows
        bint is_borrowed
    ctypedef enum tnt_outcome:
        TNT_SUCCESS, TNT_RANKS_DISAGREE, TNT_RANKS_LATE, TNT_GROUP_ENDED
    ctypedef struct tnt_report:
        char *message
        bint buffers_in_use
    ctypedef void (*tnt_release)(void *) noexcept nogil
    ctypedef struct tnt_table:
        uint32_t version
        int64_t process
        void *(*start)(int64_t, const tnt_leaf *, int, int) noexcept nogil
        void *(*start_on_stream)(int64_t, const tnt_leaf *, int, void *) noexcept nogil
        tnt_outcome (*finish)(void *, tnt_leaf *, tnt_report *) noexcept nogil
        int (*take)(int64_t, void *, void *, size_t) noexcept nogil
        int (*is_done)(void *) noexcept nogil
        void (*hold)(void *, tnt_release, void *) noexcept nogil
