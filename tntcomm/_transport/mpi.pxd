# For mpi_collectives.pyx alone. Every call into MPI goes between the lock and the unlock.

cdef void *find(object module, str name) except NULL
cdef void lock_mpi() noexcept nogil
cdef int unlock_mpi(int code) noexcept nogil
