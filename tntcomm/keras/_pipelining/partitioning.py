"""Cuts a model's graph. A partition is what stays connected once the cuts are taken out.

Every rank has the batch, so the model's inputs reach all partitions, and so does whatever plain
operations make of them. The model's outputs all travel to the last partition.
"""

import dataclasses
import graphlib
from collections.abc import Iterable
from typing import Any

import keras

from tntcomm.keras import _private
from tntcomm.keras._pipelining import private
from tntcomm.keras.layers import SplitLayer

Node = Any  # one call of a layer or an operation
_Tensors = dict[int, keras.KerasTensor]  # by id, as they have no equality
_OWN_METHODS = (
    "call",
    "compute_loss",
    "compute_metrics",
    "train_step",
    "test_step",
    "predict_step",
)


@dataclasses.dataclass
class Partition:
    nodes: list[Node]
    sources: dict[int, list[keras.KerasTensor]] = dataclasses.field(default_factory=dict)
    targets: dict[int, list[keras.KerasTensor]] = dataclasses.field(default_factory=dict)

    @property
    def layers(self) -> list[keras.Layer]:
        operations = {id(node.operation): node.operation for node in self.nodes}
        return [each for each in operations.values() if isinstance(each, keras.Layer)]

    @property
    def weights(self) -> list[Any]:
        return list({id(x): x for layer in self.layers for x in layer.weights}.values())


def _is_cut(node: Node) -> bool:
    return isinstance(node.operation, SplitLayer)


def cuts_in(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in _private.all_layers(model) if isinstance(layer, SplitLayer)]


def check_kind(model: keras.Model) -> None:
    kind = next((each for each in private.GRAPH_MODELS if isinstance(model, each)), None)
    for name in _OWN_METHODS:
        if kind is None or getattr(type(model), name) is not getattr(kind, name):
            raise ValueError(
                f"a model with its own {name}() cannot be cut; make it a plain Functional or "
                "Sequential model, or pass ParallelStrategy.DATA"
            )
    for cut in cuts_in(model):
        if all(cut is not layer for layer in model.layers):
            raise ValueError(
                f"cut {cut.name!r} is inside another layer or model; put it in the outermost one"
            )


class _Graph:
    def __init__(self, functional: keras.Model) -> None:
        self.nodes = _private.nodes_in_order(functional)
        self.inputs = {id(tensor) for tensor in functional.inputs}
        self._makers = {id(tensor): node for node in self.nodes for tensor in node.outputs}
        self.floating = self._floating({id(tensor) for tensor in functional.outputs})
        self.fixed = [node for node in self.nodes if node not in self.floating]

    def makers(self, tensors: Iterable[keras.KerasTensor]) -> list[Node]:
        return [self._makers[id(tensor)] for tensor in tensors if id(tensor) in self._makers]

    def _floating(self, outputs: set[int]) -> set[Node]:
        """Those that each partition computes for itself: from inputs alone, or for masks alone."""
        floating: set[Node] = set()
        for node in self.nodes:
            is_plain = _is_cut(node) or not isinstance(node.operation, keras.Layer)
            if is_plain and floating.issuperset(self.makers(node.input_tensors)):
                floating.add(node)
        needed = set(outputs)
        for node in reversed(self.nodes):
            if isinstance(node.operation, keras.Layer) or needed & set(map(id, node.outputs)):
                needed.update(map(id, _unmasking_inputs(node)))
            else:
                floating.add(node)
        return floating

    def with_floating(self, nodes: list[Node], wanted: list[keras.KerasTensor]) -> list[Node]:
        chosen = set(nodes) | self.floating.intersection(self.makers(wanted))
        for node in reversed(self.nodes):
            if node in chosen:
                chosen |= self.floating.intersection(self.makers(node.input_tensors))
        return [node for node in self.nodes if node in chosen]


def _unmasking_inputs(node: Node) -> list[keras.KerasTensor]:
    """Keras hands a layer its inputs' masks as further inputs, which no user could cut."""
    masks = {id(_private.mask_of(tensor)) for tensor in node.input_tensors}
    return [tensor for tensor in node.input_tensors if id(tensor) not in masks]


def _components(graph: _Graph) -> list[list[Node]]:
    homes = {node: [node] for node in graph.fixed}

    def join(one: Node, other: Node) -> None:
        small, large = sorted((homes[one], homes[other]), key=len)
        if small is not large:
            large += small
            homes.update(dict.fromkeys(small, large))

    after_cuts = []
    for node in graph.fixed:
        for maker in graph.makers(_unmasking_inputs(node)):
            if maker in homes and (_is_cut(node) or not _is_cut(maker)):
                join(maker, node)
            elif maker in homes:
                after_cuts.append(node)
    # Branches that start from one input, with no cut before them, belong together.
    later, readers = {id(homes[node]) for node in after_cuts}, {}  # type: ignore[var-annotated]
    for node in [node for node in graph.fixed if id(homes[node]) not in later]:
        for tensor in graph.inputs.intersection(map(id, node.input_tensors)):
            join(readers.setdefault(tensor, node), node)
    return list({id(homes[node]): homes[node] for node in graph.fixed}.values())


def _check_cuts(graph: _Graph, homes: dict[Node, int]) -> None:
    fed = {
        homes[node]
        for node in graph.fixed
        for maker in graph.makers(_unmasking_inputs(node))
        if homes.get(maker, homes[node]) != homes[node]
    }
    for cut in filter(_is_cut, graph.nodes):
        readers = [node for node in graph.fixed if cut in graph.makers(node.input_tensors)]
        is_on_input = cut not in homes
        if (
            not readers
            or any(map(_is_cut, readers))
            or (is_on_input and homes[readers[0]] not in fed)
        ):
            remedy = "it has no layer on one side; move it between two layers, or remove it"
        elif not is_on_input and all(homes[reader] == homes[cut] for reader in readers):
            remedy = (
                f"another branch joins {readers[0].operation.name!r} to the layers before it; "
                "put a SplitLayer on every branch that crosses there"
            )
        else:
            continue
        raise ValueError(f"cut {cut.operation.name!r} separates nothing, as {remedy}")


def _in_order(graph: _Graph, components: list[list[Node]]) -> list[list[Node]]:
    homes = {node: index for index, nodes in enumerate(components) for node in nodes}
    _check_cuts(graph, homes)
    sources = {
        index: {
            homes.get(maker, index)
            for node in graph.with_floating(nodes, [])
            for maker in graph.makers(node.input_tensors)
        }
        - {index}
        for index, nodes in enumerate(components)
    }
    try:
        return [components[index] for index in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        circle = {
            cut.operation.name for i in error.args[1] for cut in components[i] if _is_cut(cut)
        }
        raise ValueError(
            f"a branch bypasses cuts {sorted(circle)}, so their partitions would feed one another "
            "in a circle; put a SplitLayer on that branch too"
        ) from None


def _check_weights(model: keras.Model, partitions: list[Partition]) -> None:
    homes: dict[int, int] = {}
    for index, partition in enumerate(partitions):
        for weight in partition.weights:
            if homes.setdefault(id(weight), index) != index:
                raise ValueError(
                    f"weight {weight.path!r} is used in partitions {homes[id(weight)]} and "
                    f"{index}; move the cuts so that all its uses lie in one, or give each a layer"
                )
    for weight in model.weights:
        if id(weight) not in homes:
            raise ValueError(f"weight {weight.path!r} belongs to no layer, and so to no partition")


def _check_crossing(tensor: keras.KerasTensor) -> None:
    if tensor.dtype == "string" or tensor.sparse or getattr(tensor, "ragged", False):
        raise ValueError(
            f"only dense, numeric tensors can leave a partition, not {tensor}; move the cut"
        )


def partition(model: keras.Model) -> list[Partition]:
    """Return the partitions of a built model, each after those that feed it."""
    functional = _private.graph_of(model)
    if functional is None:
        raise ValueError("the model's layers make no graph to cut; start it with a keras.Input")
    graph = _Graph(functional)
    ordered = _in_order(graph, _components(graph))
    homes = {node: index for index, nodes in enumerate(ordered) for node in nodes}
    partitions: list[Partition] = []
    for index, nodes in enumerate(ordered):
        outputs = list(functional.outputs) * (index == len(ordered) - 1)
        own = Partition(graph.with_floating(nodes, outputs))
        read: _Tensors = {id(x): x for node in own.nodes for x in node.input_tensors}
        for tensor in (read | {id(x): x for x in outputs}).values():
            for source in {homes.get(maker, index) for maker in graph.makers([tensor])} - {index}:
                _check_crossing(tensor)
                own.sources.setdefault(source, []).append(tensor)
                partitions[source].targets[index] = own.sources[source]
        partitions.append(own)
    _check_weights(model, partitions)
    return partitions
