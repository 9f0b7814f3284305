"""Data-parallel `model.fit`. Run it with `tntcomm run -n 2 examples/digits_fit.py`."""

import keras
from digits_data import load, new_model

import tntcomm as tnt
from tntcomm.keras import DistributedOptimizer, callbacks

train, test = load()
rate = 0.005 * tnt.get_size()

model = new_model()
model.compile(
    DistributedOptimizer(keras.optimizers.Adam(rate)),
    "sparse_categorical_crossentropy",
    metrics=["accuracy"],
    jit_compile=False,
)
model.fit(
    *train,
    batch_size=25,
    epochs=8,
    verbose=2 if tnt.is_master_rank() else 0,
    callbacks=[
        callbacks.BroadcastVariables(),
        callbacks.AverageMetrics(),
        callbacks.LearningRateWarmup(rate, warmup_epochs=2),
    ],
)

if tnt.is_master_rank():
    print(f"test accuracy: {model.evaluate(*test, verbose=0)[1]:.3f}")
