"""The handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI), and a model."""

from typing import Any

import keras
import numpy as np
from sklearn.datasets import load_digits

import tntcomm as tnt

TEST_SAMPLES = 297


def load_whole() -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """Return the training set and the test set."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    order = np.random.default_rng(0).permutation(len(labels))
    test, train = order[:TEST_SAMPLES], order[TEST_SAMPLES:]
    return (images[train], labels[train]), (images[test], labels[test])


def load() -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """Return this rank's share of the training set, and the whole test set."""
    (images, labels), test = load_whole()
    # Every rank must take the same number of steps, so the shares are equal.
    share = len(labels) // tnt.get_size()
    own = slice(tnt.get_rank() * share, (tnt.get_rank() + 1) * share)
    return (images[own], labels[own]), test


def new_model() -> keras.Model:
    return keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]
    )
