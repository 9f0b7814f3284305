"""The private names of `tf.data` that Tarantella's `Dataset` relies on."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops

OF_ANY_SIZE = -1
# Where the two seeds stand among an op's inputs. The later versions also take, as their last, a
# generator that has been seeded already.
_WITH_GENERATOR = {"ShuffleDatasetV3": 2, "ShuffleAndRepeatDatasetV2": 2, "RandomDatasetV2": 0}
_FIRST_SEEDS = _WITH_GENERATOR | {name[:-2]: place for name, place in _WITH_GENERATOR.items()}
_REMEDY = "give it a seed, the same on every rank, or leave the cutting to tnt.Model"


def _nested_ops(dataset: tf.data.Dataset) -> Iterator[tf.Operation]:
    for wrapper in dataset._functions():
        yield from wrapper.function.graph.get_operations()


def batch_size(dataset: tf.data.Dataset) -> int | None:
    """Return None if it is not batched."""
    kind = type(dataset).__name__
    if kind == "_UnbatchDataset":
        return None
    if kind == "_RebatchDataset" or any("BatchDataset" in op.type for op in _nested_ops(dataset)):
        return OF_ANY_SIZE
    for name in ("_batch_size", "_batch_size_t"):
        if hasattr(dataset, name):
            return int(getattr(dataset, name))
    return next(filter(None, map(batch_size, dataset._inputs())), None)


def _shows_shuffle(dataset: tf.data.Dataset) -> bool:
    is_unseeded = hasattr(dataset, "_seed2") and int(dataset._seed) == int(dataset._seed2) == 0
    return is_unseeded or any(map(_shows_shuffle, dataset._inputs()))


def _unseeded(nodes: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Yield each such node of a graph or function, with the constants that are its seeds."""
    constants = {node.name: node.attr["value"].tensor for node in nodes if node.op == "Const"}
    for node in nodes:
        if node.op in _FIRST_SEEDS:
            names = [name.partition(":")[0] for name in node.input[_FIRST_SEEDS[node.op] :][:2]]
            seeds = [constants[name] for name in names if name in constants]
            if len(seeds) == 2 and not any(map(tf.make_ndarray, seeds)):
                yield node, seeds


def with_seeded_shuffles(dataset: tf.data.Dataset, seed: int) -> tf.data.Dataset:
    """A dataset cannot be changed, and may hide its inputs, so this edits and reloads its graph."""
    graph, policy = tf.compat.v1.GraphDef(), tf.data.experimental.ExternalStatePolicy.IGNORE
    try:
        graph.ParseFromString(dataset._as_serialized_graph(external_state_policy=policy).numpy())
    except tf.errors.OpError:
        graph.Clear()
    if not graph.node and _shows_shuffle(dataset):
        raise ValueError(f"the dataset cannot be copied to seed its shuffle; {_REMEDY}")
    if any(list(_unseeded(function.node_def)) for function in graph.library.function):
        raise ValueError(f"a shuffle inside one of the dataset's functions has no seed; {_REMEDY}")
    unseeded = list(_unseeded(graph.node))
    if not unseeded:
        return dataset
    for number, (node, seeds) in enumerate(unseeded, 1):
        if node.op in _WITH_GENERATOR:
            node.input[-1] = graph.node.add(name=f"generator{number}", op="DummySeedGenerator").name
        for tensor, value in zip(seeds, (seed, number), strict=True):
            tensor.CopyFrom(tf.make_tensor_proto(value, tf.int64))
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    seeded = dataset_ops.from_variant(variant, dataset.element_spec)
    seeded._original = dataset  # owns the Python functions that the graph calls
    return seeded.with_options(dataset.options())
