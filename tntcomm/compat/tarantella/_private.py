"""The private names of `tf.data` that Tarantella's `Dataset` relies on."""

from collections.abc import Iterator

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops

# These take a last input, the generator that has already been seeded. Their forerunners do not.
_FORERUNNERS = {
    "ShuffleDatasetV3": "ShuffleDataset",
    "ShuffleAndRepeatDatasetV2": "ShuffleAndRepeatDataset",
}


def _stages(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """The last comes first."""
    yield dataset
    for source in dataset._inputs():
        yield from _stages(source)


def batch_size(dataset: tf.data.Dataset) -> int | None:
    """Return None if it is not batched."""
    if type(dataset).__name__ == "_UnbatchDataset":
        return None
    for name in ("_batch_size", "_batch_size_t"):
        if hasattr(dataset, name):
            return int(getattr(dataset, name))
    return next(filter(None, map(batch_size, dataset._inputs())), None)


def _is_unseeded(stage: tf.data.Dataset) -> bool:
    return "Shuffle" in type(stage).__name__ and int(stage._seed) == int(stage._seed2) == 0


def with_seeded_shuffles(dataset: tf.data.Dataset, seed: int) -> tf.data.Dataset:
    """A dataset cannot be changed, so this edits and reloads its graph."""
    if not any(map(_is_unseeded, _stages(dataset))):
        return dataset
    graph = tf.compat.v1.GraphDef()
    try:
        policy = tf.data.experimental.ExternalStatePolicy.IGNORE
        graph.ParseFromString(dataset._as_serialized_graph(external_state_policy=policy).numpy())
    except tf.errors.OpError as error:
        raise ValueError(
            "the dataset cannot be rebuilt with a seed; give its shuffle one"
        ) from error
    nodes = {node.name: node for node in graph.node}
    for number, node in enumerate(node for node in graph.node if node.op in _FORERUNNERS):
        node.op = _FORERUNNERS[node.op]
        del node.input[-1]
        seeds = [nodes[name].attr["value"].tensor for name in node.input[2:4]]
        if not any(map(tf.make_ndarray, seeds)):
            for tensor, value in zip(seeds, (seed, number + 1), strict=True):
                tensor.CopyFrom(tf.make_tensor_proto(value, tf.int64))
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    seeded = dataset_ops.from_variant(variant, dataset.element_spec)
    seeded._original = dataset  # owns the Python functions that the graph calls
    return seeded.with_options(dataset.options())
