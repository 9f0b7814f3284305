"""Horovod's names for reductions and compressions."""

import enum
from typing import Any

import tensorflow as tf


class ReduceOp(enum.IntEnum):
    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5


Average, Sum, Adasum, Min, Max, Product = ReduceOp
_OP_NAMES = {Average: "mean", Sum: "sum", Min: "min", Max: "max", Product: "prod"}


def op_name(op: Any, average: bool | None = None) -> str:
    if op is not None and average is not None:
        raise ValueError("give op or average, not both; op supersedes average")
    if op is None:
        return "sum" if average is not None and not average else "mean"
    if op == Adasum:
        raise NotImplementedError("tntcomm has no Adasum; use op=Average")
    if op not in _OP_NAMES:
        raise ValueError(f"op must be Average, Sum, Min, Max or Product, not {op!r}")
    return _OP_NAMES[op]


class _Uncompressed:
    @staticmethod
    def compress(tensor: tf.Tensor) -> tuple[tf.Tensor, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: tf.Tensor, ctx: Any) -> tf.Tensor:
        return tensor


class _Halved:
    @staticmethod
    def compress(tensor: tf.Tensor) -> tuple[tf.Tensor, Any]:
        return tf.cast(tensor, tf.float16) if tensor.dtype.is_floating else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: tf.Tensor, ctx: Any) -> tf.Tensor:
        return tf.cast(tensor, ctx)


class Compression:
    """How floats travel: `none`, as they are, or `fp16`."""

    none = _Uncompressed
    fp16 = _Halved


def compression_name(compression: Any) -> str | None:
    if compression not in (Compression.none, Compression.fp16):
        raise NotImplementedError(
            f"compression must be Compression.none or Compression.fp16, not {compression!r}; "
            'tntcomm.tf also takes compression="bf16"'
        )
    return "fp16" if compression is Compression.fp16 else None
