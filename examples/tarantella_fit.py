"""`fit` in Tarantella's idiom. Run it with `tntcomm run -n 2 examples/tarantella_fit.py`."""

import keras
import tensorflow as tf
from digits_data import load_whole, new_model

import tntcomm.compat.tarantella as tnt  # was: import tarantella as tnt

train, test = load_whole()
train_batches = tf.data.Dataset.from_tensor_slices(train).shuffle(1500, seed=42).batch(60)
test_batches = tf.data.Dataset.from_tensor_slices(test).batch(60)

model = tnt.Model(new_model())
model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(
    train_batches,
    validation_data=test_batches,
    epochs=8,
    shuffle=False,
    verbose=2,
    callbacks=[keras.callbacks.EarlyStopping(patience=2)],
)

_, accuracy = model.evaluate(test_batches, verbose=0)
if tnt.is_master_rank():
    print(f"test accuracy: {accuracy:.3f}")
