cdef bytes locate()
