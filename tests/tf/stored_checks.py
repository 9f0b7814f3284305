"""Files that a release of tntcomm has saved must open in every later one. On 3 ranks."""

from pathlib import Path

import keras
import numpy as np

import tntcomm as tnt
import tntcomm.compat.horovod.tensorflow as hvd
from tntcomm.keras.layers import SplitLayer

# The release at commit 8c6d72f saved this with Keras 3.16, and gave these predictions before and
# after one further step on 2 ranks.
SAVED = Path(__file__).with_name("released") / "format_1.keras"
BEFORE = [-0.246003, -0.175197, -0.098377, -0.018405, 0.062533, 0.142923, 0.220182, 0.290898]
AFTER = [-0.249113, -0.176498, -0.097946, -0.016517, 0.065603, 0.147118, 0.225621, 0.297687]
X = np.linspace(-1, 1, 24, dtype="float32").reshape(8, 3)


def check_a_released_model_opens_and_trains_on():
    if tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16):
        return  # Keras cannot open the files of its own later versions
    plain = keras.saving.load_model(SAVED)
    assert [type(layer) for layer in plain.layers[1:3]] == [hvd.SyncBatchNormalization, SplitLayer]
    model = tnt.Model(plain, tnt.ParallelStrategy.DATA)
    np.testing.assert_allclose(model.predict(X, verbose=0).ravel(), BEFORE, atol=2e-6)
    model.fit(X, X.sum(axis=1), batch_size=8, shuffle=False, verbose=0)
    np.testing.assert_allclose(model.predict(X, verbose=0).ravel(), AFTER, atol=2e-4)
