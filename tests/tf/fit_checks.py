"""`fit` equals serial training on the joined batches, with the same bits on every rank."""

import pytest
from keras import optimizers
from tf_jobs import MODES
from training import assert_fits_as_serial


@pytest.mark.exhaustive
def check_sgd_with_momentum():
    for mode in MODES:
        assert_fits_as_serial(lambda: optimizers.SGD(0.1, momentum=0.9), mode)


def check_adam():
    for mode in MODES:
        assert_fits_as_serial(lambda: optimizers.Adam(0.01), mode)


@pytest.mark.exhaustive
def check_adamw():
    for mode in MODES:
        assert_fits_as_serial(lambda: optimizers.AdamW(0.01, weight_decay=0.1), mode)
