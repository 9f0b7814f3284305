"""The collectives under `jit_compile=True`, as custom calls. Their API is not public."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from tntcomm._api.ffi import table
from tntcomm.tf import _ops, _order

REMEDY = "pass jit_compile=False"


def _custom_call(
    token: tf.Tensor,
    numbers: Sequence[int],
    inputs: Sequence[tf.Tensor],
    specs: Sequence[tf.TensorSpec],
) -> list[tf.Tensor]:
    from tensorflow.compiler.tf2xla.python import xla

    results = xla.custom_call_v2(
        "tntcomm",
        [token, *inputs],
        [tf.TensorSpec([], token.dtype), *specs],
        backend_config=" ".join(map(str, numbers)),
        has_side_effect=True,
    )
    return list(results)


@functools.cache
def _problem() -> str | None:
    """Register the custom call, and make sure that its failures are heard. Sends nothing."""
    if problem := _ops.library.tnt_register_xla():
        return str(problem.decode())
    another_process = [table.PROCESS + 1, 0, 0]
    probe = tf.function(
        lambda token: _custom_call(token, another_process, [], []),
        jit_compile=True,
        autograph=False,
    )
    try:
        with tf.init_scope(), tf.device("CPU"):
            probe(tf.zeros([]))[0].numpy()
    except (tf.errors.OpError, ImportError, AttributeError) as error:
        return None if "traced in another process" in str(error) else str(error)
    return "a custom call's failure goes unnoticed"


def _is_on_gpu() -> bool:
    requested = tf.DeviceSpec.from_string(tf.no_op().device).device_type
    return bool(requested != "CPU" and tf.config.get_visible_devices("GPU"))


def run(site: int, inputs: Sequence[tf.Tensor], specs: Sequence[tf.TensorSpec]) -> list[tf.Tensor]:
    if _is_on_gpu():
        raise ValueError(
            f"tntcomm's collectives run under XLA on the CPU alone; {REMEDY}. In Keras, give that "
            "to compile(), which otherwise turns XLA on where it sees a GPU."
        )
    if problem := _problem():
        raise ValueError(
            f"tntcomm cannot use the XLA of TensorFlow {tf.__version__}: {problem}; {REMEDY}"
        )
    numbers = [table.PROCESS, site, len(inputs)]
    for tensor in inputs:
        numbers += [tensor.shape.rank, *tensor.shape]
    # XLA neither orders side effects nor keeps unused ones, so each call feeds the next a token.
    with _order.next_turn() as handle:
        token = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)
        token, *results = _custom_call(token, numbers, inputs, specs)
        tf.raw_ops.AssignVariableOp(resource=handle, value=token)
    return results
