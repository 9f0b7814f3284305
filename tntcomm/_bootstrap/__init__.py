"""Launches ranks, and starts and ends MPI. Only this and the MPI transport know of MPI."""
