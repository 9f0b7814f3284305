"""ResNet-50 on synthetic data, in Horovod's idiom.

Run it with `tntcomm run -n 2 examples/horovod_resnet.py`; on a CPU, add `--image-size 64`.
"""

import argparse
import time

import keras
import tensorflow as tf

import tntcomm.compat.horovod.tensorflow as hvd  # was: import horovod.tensorflow as hvd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch-size", type=int, default=8, help="on each rank")
parser.add_argument("--image-size", type=int, default=224)
parser.add_argument("--steps", type=int, default=10, help="how many to time")
options = parser.parse_args()

hvd.init()
if gpus := tf.config.list_physical_devices("GPU"):
    tf.config.set_visible_devices(gpus[hvd.local_rank() % len(gpus)], "GPU")

shape = (options.image_size, options.image_size, 3)
images = tf.random.normal((options.batch_size, *shape))
labels = tf.random.uniform([options.batch_size], maxval=1000, dtype=tf.int32)
model = keras.applications.ResNet50(weights=None, input_shape=shape, classifier_activation=None)
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
optimizer = keras.optimizers.SGD(0.001 * hvd.size(), momentum=0.9)


def train(is_first: bool) -> tf.Tensor:
    with tf.GradientTape() as recording:
        loss = cross_entropy(labels, model(images, training=True))
    tape = hvd.DistributedGradientTape(recording, compression=hvd.Compression.fp16)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    if is_first:  # only now does the optimizer have its variables
        hvd.broadcast_variables(model.variables, root_rank=0)
        hvd.broadcast_variables(optimizer.variables, root_rank=0)
    return hvd.allreduce(loss, name="loss")


step = tf.function(train)
step(True)
step(False)  # traces it again, so it is not timed

began = time.perf_counter()
losses = [float(step(False)) for _ in range(options.steps)]
speed = options.steps * options.batch_size * hvd.size() / (time.perf_counter() - began)

weights = tf.concat([tf.reshape(each, [-1]) for each in model.trainable_variables], 0)
spread = tf.reduce_max(hvd.allreduce(weights, op=hvd.Max) - hvd.allreduce(weights, op=hvd.Min))
if hvd.rank() == 0:
    print(f"{speed:.1f} images a second on {hvd.size()} ranks; the last loss is {losses[-1]:.3f}")
    print(f"the ranks' weights differ by {spread:g}")
