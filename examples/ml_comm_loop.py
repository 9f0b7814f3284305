"""A TF1 session in ml_comm's idiom. Run it with `tntcomm run -n 2 examples/ml_comm_loop.py`."""

import numpy as np
import tensorflow.compat.v1 as tf
from digits_data import load

import tntcomm.compat.ml_comm as mc  # was: import ml_comm as mc

EPOCHS, BATCH_SIZE = 10, 25

tf.disable_eager_execution()
mc.init_mpi()
(images, labels), (test_images, test_labels) = load()
starts = range(0, len(labels), BATCH_SIZE)

x, y = tf.placeholder(tf.float32, [None, 64]), tf.placeholder(tf.int64, [None])
hidden, output = tf.get_variable("hidden", [64, 64]), tf.get_variable("output", [64, 10])
logits = tf.nn.relu(x @ hidden) @ output
loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=logits))
weights = tf.trainable_variables()

mc.init(1, 1, sum(each.shape.num_elements() for each in weights), "tensorflow")
# After the first epoch, each step's gradients travel while the next is computed.
mc.config_team(0, 0, len(starts), EPOCHS * len(starts), 1, 100)

averages = mc.gradients(tf.gradients(loss, weights), 0)
train = tf.train.AdamOptimizer(0.005).apply_gradients(zip(averages, weights, strict=True))
copy_from_root = list(map(tf.assign, weights, mc.broadcast(weights, 0)))

with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    session.run(copy_from_root)
    for epoch in range(1, EPOCHS + 1):
        total = np.zeros(1)
        for start in starts:
            rows = slice(start, start + BATCH_SIZE)
            total += session.run([loss, train], {x: images[rows], y: labels[rows]})[0]
        mc.average(total)
        if mc.get_rank() == 0:
            print(f"epoch {epoch}: loss {total[0] / len(starts):.4f}")

    if mc.check_buffers_match(session.run(weights), 1):
        raise SystemExit("the ranks' weights have drifted apart")
    if mc.get_rank() == 0:
        predicted = session.run(logits, {x: test_images}).argmax(axis=1)
        print(f"test accuracy: {(predicted == test_labels).mean():.3f}")

mc.finalize()
