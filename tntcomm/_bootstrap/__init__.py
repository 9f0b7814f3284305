"""How a rank joins a job and leaves it, and starts and ends MPI."""
