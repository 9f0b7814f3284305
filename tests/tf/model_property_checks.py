"""tnt.Model equals serial Keras for any sample count and batch size, on 1 to 4 ranks."""

import functools

import hypothesis
import properties
from hypothesis import strategies as st
from serial import assert_close, assert_same_fit, dense, pair, samples
from shared_rank import cache_in_test

import tntcomm as tnt

EXAMPLES = properties.EXAMPLES // 3


@cache_in_test
def models_on(ranks):
    """They train on from example to example, as tracing would take most of the time."""
    group = tnt.Group(range(ranks))
    wrap = functools.partial(tnt.Model, group=group)
    return group, *pair(dense, wrap=wrap, metrics=lambda: ["mae"])


def check_weights_history_and_outputs():
    @hypothesis.settings(
        max_examples=EXAMPLES,
        derandomize=True,  # so that every rank draws the same
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
    )
    @hypothesis.given(st.integers(1, 30), st.integers(1, 12), st.integers(1, 4))
    @hypothesis.example(9, 8, 4)
    @hypothesis.example(7, 2, 3)
    def check(count, batch_size, ranks):
        if tnt.get_rank() >= ranks:
            return
        group, serial, model = models_on(ranks)
        model.set_weights(serial.get_weights())
        (x, y), held_out = samples(count), samples(count // 2 + 1, seed=2)
        options = {"batch_size": batch_size, "shuffle": False, "validation_data": held_out}
        assert_same_fit(serial, model, x, y, group=group, **options)
        assert_close(*(each.predict(x, batch_size, verbose=0) for each in (model, serial)))

    check()
