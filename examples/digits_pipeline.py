"""A model in two partitions. Run it with `tntcomm run -n 2 examples/digits_pipeline.py`.

On 4 ranks, two copies of the pipeline share each batch. On one, the model runs whole.
"""

import keras
from digits_data import load_whole

import tntcomm as tnt

train, test = load_whole()

plain = keras.Sequential(
    [
        keras.Input((64,)),
        keras.layers.Dense(64, "relu"),
        tnt.keras.layers.SplitLayer(),
        keras.layers.Dense(64, "relu"),
        keras.layers.Dense(10, "softmax"),
    ]
)
model = tnt.Model(plain, micro_batches=4)
model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(*train, batch_size=50, epochs=6, verbose=2)

_, accuracy = model.evaluate(*test, verbose=0)
if tnt.is_master_rank():
    print(f"test accuracy: {accuracy:.3f}")
