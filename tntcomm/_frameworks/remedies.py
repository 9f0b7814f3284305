"""What to pass in place of another library's value that is not one dense array."""

from typing import Any

_PLAIN_PARTS = "pass its values and its indices as separate leaves"

# By a class's package and name, so that nothing is imported and the class's module may move.
_REMEDIES = {
    ("torch", "DTensor"): "pass its to_local() for this rank's part, or its full_tensor()",
    ("torch", "ShardedTensor"): "pass its local_tensor(), or the tensors of its local_shards()",
    ("torch", "AsyncCollectiveTensor"): "pass the result of its wait()",
    ("torch", "MaskedTensor"): "pass its get_data() and its get_mask() as separate leaves",
    ("torch", "NestedTensor"): "pass its unbind()",
    ("torch", "FakeTensor"): "call tntcomm outside of FakeTensorMode and torch.compile",
    ("torch", "FunctionalTensor"): "call tntcomm outside of torch.compile and torch.export",
    ("jax", "Ref"): "pass ref[...], and assign the result to ref[...]",
    ("jax", "JAXSparse"): f"pass its todense(), or {_PLAIN_PARTS}",
    ("tensorflow", "SparseTensor"): f"pass tf.sparse.to_dense() of it, or {_PLAIN_PARTS}",
    ("tensorflow", "IndexedSlices"): f"pass tf.convert_to_tensor() of it, or {_PLAIN_PARTS}",
    ("tensorflow", "RaggedTensor"): "pass its to_tensor(), or its flat_values and row lengths",
    ("tensorflow", "TensorArray"): "pass its stack()",
    ("tensorflow", "PerReplica"): "pass its values, or the result of strategy.reduce()",
    ("tensorflow", "ShardedVariable"): "pass its variables",
    ("pint", "PlainQuantity"): "pass its m_as(unit), with the same unit on all ranks",
    ("keras", "KerasTensor"): "it has no values, so call tntcomm inside a layer's call()",
    ("keras", "Variable"): "pass its value, and assign() the result",
}
_SCIPY_SPARSE = "pass its toarray(), or move it with broadcast_object or allgather_object"


def find(value: Any) -> str | None:
    for cls in type(value).__mro__:
        module = str(cls.__module__)
        if module.startswith("scipy.sparse."):
            return _SCIPY_SPARSE
        if remedy := _REMEDIES.get((module.partition(".")[0], cls.__name__)):
            return remedy
    return None
