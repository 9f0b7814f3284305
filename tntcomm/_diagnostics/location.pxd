# These return the location in this thread, or b"" if it runs no code of the user's.
# They need the GIL.
cdef bytes locate()
cdef bytes locate_start()
