"""Names of Horovod that tntcomm does not provide, and what to do instead."""

ALTERNATIVES = {
    "join": "give all ranks the same number of steps; tntcomm.Model takes uneven data",
    "elastic": "use tntcomm.Group.shrink, or save checkpoints and start the job again",
    "PartialDistributedOptimizer": "use the one in its keras module",
    "LocalGradientAggregationHelper": "give DistributedOptimizer backward_passes_per_step",
    "BroadcastGlobalVariablesHook": "run broadcast_variables(tf.compat.v1.global_variables(), 0)",
    "broadcast_global_variables": "use broadcast_variables, or BroadcastGlobalVariablesCallback",
    "broadcast_object_fn": "use broadcast_object",
    "handle_average_backwards_compatibility": "pass op or average to allreduce",
    "check_num_rank_power_of_2": "no op needs the number of ranks to be a power of 2",
    "gpu_available": "use cuda_built",
    "data": "read the data in the ranks themselves, with tf.data's shard",
    "BestModelCheckpoint": "use keras.callbacks.ModelCheckpoint(save_best_only=True) on rank 0",
} | dict.fromkeys(
    ("compression", "functions", "mpi_ops", "sync_batch_norm"),
    "its public names are in tntcomm.compat.horovod.tensorflow itself",
)
