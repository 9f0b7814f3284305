"""A data-parallel training loop. Run it with `tntcomm run -n 2 examples/digits_custom_loop.py`."""

import keras
import tensorflow as tf
from digits_data import load, new_model

import tntcomm as tnt
from tntcomm.tf import DistributedGradientTape, broadcast_variables

train, (test_images, test_labels) = load()
dataset = tf.data.Dataset.from_tensor_slices(train).shuffle(1000).batch(25)

model = new_model()
optimizer = keras.optimizers.Adam(0.01)
broadcast_variables(model.variables)


def step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    with DistributedGradientTape(tf.GradientTape()) as tape:
        loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(labels, model(images)))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return tnt.allreduce(loss, "mean")


graph_step = tf.function(step)
for epoch in range(1, 9):
    losses = [graph_step(*batch) for batch in dataset]
    if tnt.is_master_rank():
        print(f"epoch {epoch}: loss {tf.reduce_mean(losses):.4f}")

if tnt.is_master_rank():
    predicted = model(test_images).numpy().argmax(axis=1)
    print(f"test accuracy: {(predicted == test_labels).mean():.3f}")
