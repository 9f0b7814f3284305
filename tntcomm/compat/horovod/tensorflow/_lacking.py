"""Names of Horovod that tntcomm does not provide, and what to do instead."""

ALTERNATIVES = {
    "join": "give all ranks the same number of steps; tntcomm.Model takes uneven data",
    "elastic": "save checkpoints and start the job again, on any number of ranks",
    "DistributedOptimizer": "use the one in its keras module, or DistributedGradientTape",
    "PartialDistributedGradientTape": "use DistributedGradientTape's register_local_source",
    "PartialDistributedOptimizer": "use DistributedOptimizer, and its register_local_var",
    "BroadcastGlobalVariablesHook": "run broadcast_variables(tf.compat.v1.global_variables(), 0)",
    "broadcast_global_variables": "use broadcast_variables, or BroadcastGlobalVariablesCallback",
    "broadcast_object_fn": "use broadcast_object",
    "process_set_included_op": "use the process set's included()",
    "BestModelCheckpoint": "use keras.callbacks.ModelCheckpoint(save_best_only=True) on rank 0",
}
