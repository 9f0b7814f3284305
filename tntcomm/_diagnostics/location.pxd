# Returns "file:line" of the user's own code in this thread, or b"". It needs the GIL.
cdef bytes locate()
