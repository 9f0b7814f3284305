"""Layers, losses, metrics and steps as users write them, of which some pool a batch's rows."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

registered = keras.saving.register_keras_serializable("tests")


@registered
class Scaling(keras.Layer):
    """Treats each row alone, and adds a mean over the rows to the loss."""

    def build(self, shape):
        self.factor = self.add_weight((shape[-1],), "ones")

    def call(self, x):
        self.add_loss(0.1 * ops.mean(x**2))
        return x * self.factor


@registered
class Centring(keras.Layer):
    def call(self, x):
        return x - ops.mean(x, axis=0)


@registered
class SummedPenalty(keras.Layer):
    def call(self, x):
        self.add_loss(1e-4 * ops.sum(x**2))
        return x


@registered
class Counting(keras.Layer):
    def build(self, shape):
        self.rows = self.add_weight((), "zeros", "int32", trainable=False, name="rows")

    def call(self, x, training=False):
        if training:
            self.rows.assign_add(ops.shape(x)[0])
        return x


@registered
def summed_error(y, predicted):
    return 0.1 * ops.sum((y - predicted) ** 2)


@registered
def root_error(y, predicted):
    return ops.sqrt(ops.mean((y - predicted) ** 2))


@registered
def row_error(y, predicted):
    return ops.mean(ops.abs(y - predicted) ** 3, axis=-1)


@registered
class Contrastive(keras.Loss):
    def call(self, y, predicted):
        scores = ops.matmul(predicted, ops.transpose(y))
        return ops.logsumexp(scores, axis=1) - ops.sum(predicted * y, axis=1)


@registered
class SmallestError(keras.Metric):
    def __init__(self, name="smallest", **options):
        super().__init__(name=name, **options)
        self.value = self.add_variable((), keras.initializers.Constant(np.inf))

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(ops.minimum(self.value, ops.min(ops.abs(y_true - y_pred))))

    def reset_state(self):
        self.value.assign(np.inf)

    def result(self):
        return self.value


@registered
class OwnStep(keras.Sequential):
    """The step of Keras's own guide, with places for a subclass to change it."""

    def objective(self, x, y, predicted, weights):
        return self.compute_loss(x, y, predicted, weights)

    def adjusted(self, gradients):
        return gradients

    def train_step(self, data):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            predicted = self(x, training=True)
            loss = self.objective(x, y, predicted, weights)
        gradients = self.adjusted(tape.gradient(loss, self.trainable_weights))
        self.optimizer.apply(gradients, self.trainable_weights)
        self.metrics[0].update_state(loss)
        return self.compute_metrics(x, y, predicted, weights)


@registered
class Clipping(OwnStep):
    def adjusted(self, gradients):
        return tf.clip_by_global_norm(gradients, 0.3)[0]


@registered
class Summing(OwnStep):
    def objective(self, x, y, predicted, weights):
        return summed_error(y, predicted)


def stack(*middle, kind=keras.Sequential, outputs=2, activation=None):
    hidden = layers.Dense(4, "tanh")
    return kind([keras.Input((5,)), hidden, *middle, layers.Dense(outputs, activation)])
