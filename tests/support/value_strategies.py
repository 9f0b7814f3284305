"""Hypothesis strategies for forms. They are not in `values.py`, as hypothesis is slow to import."""

from hypothesis import strategies as st
from values import Leaf, Pair

# Around the sizes at which a payload leaves the header's line, the agreement and a single chunk.
LONG_LENGTHS = [33, 513, 4099, 20011, 70001, 300007]


def leaves(dtypes):
    short = st.lists(st.integers(0, 4), max_size=3).map(tuple)
    long = st.sampled_from(LONG_LENGTHS).map(lambda length: (length,))
    shapes = st.one_of(short, short, long)
    return st.builds(Leaf, st.sampled_from(dtypes), shapes, st.integers(0, 999))


def forms(leaf_forms):
    keys = st.one_of(st.text("abé", max_size=9), st.integers(-2, 2), st.tuples(st.booleans()))
    return st.recursive(
        st.one_of(leaf_forms, leaf_forms, leaf_forms, st.none()),
        lambda children: st.one_of(
            st.lists(children, max_size=4),
            st.lists(children, max_size=3).map(tuple),
            st.dictionaries(keys, children, max_size=4),
            st.builds(Pair, children, children),
        ),
        max_leaves=8,
    )
