"""Pipeline parallelism: each rank of a replica runs one partition of the model."""
