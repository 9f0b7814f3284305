# A thread that has borrowed the signals must return them. All but `has_caught` need the GIL.

cdef enum:  # what `run_handlers` returns; one that passes a signal on has returned them all
    STILL_BORROWED, PASSED_ON, PASSED_ON_CTRL_C

cdef bint has_caught() noexcept nogil
cdef bint borrow_signals() except -1
cdef int run_handlers() except -1
cdef int return_signals() except -1
cdef int raise_in_main_thread(object error) except -1
