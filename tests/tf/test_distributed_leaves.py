"""TensorFlow's values that lie on several devices, which must be set up before it starts."""

import pytest
from jobs import on_ranks

import tntcomm as tnt

pytestmark = pytest.mark.slow


@on_ranks(2, 200, new_processes=True)
def test_distributed_values_are_read_whole_or_refused():
    import tensorflow as tf
    from tensorflow.experimental import dtensor

    (cpu,), devices = tf.config.list_physical_devices("CPU"), ["CPU:0", "CPU:1"]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(devices)
    with strategy.scope():
        mirrored = tf.Variable(1.0)
        summed = tf.Variable(
            1.0,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.SUM,
        )
    tnt.allreduce([mirrored, summed], out=[mirrored, summed])
    assert ([copy.numpy() for copy in mirrored.values], summed.numpy()) == ([2, 2], 4)

    layout = dtensor.Layout(["a"], dtensor.create_mesh([("a", 2)], devices=devices))
    sharded = dtensor.pack([tf.ones(1), tf.zeros(1)], layout)
    for x, remedy in [
        (strategy.run(lambda: tf.ones(1)), r"strategy.reduce\(\)"),
        (sharded, r"dtensor.unpack\(\)"),
        (dtensor.DVariable(sharded), r"dtensor.unpack\(\)"),
    ]:
        with pytest.raises(TypeError, match=rf"x\[0\] is a .*{remedy}"):
            tnt.allreduce([x])
