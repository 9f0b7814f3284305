"""Calls inside `jit`: their values, their order and what is refused."""

import dataclasses
import functools
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jobs import command_line, write_script

import tntcomm as tnt
from tntcomm import testing

jax = pytest.importorskip("jax")
jnp = jax.numpy

from jax_jobs import assert_close, run_checks  # noqa: E402


@functools.partial(jax.tree_util.register_dataclass, data_fields=["w"], meta_fields=["label"])
@dataclasses.dataclass
class Layer:
    w: object
    label: object = "dense"


@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, *items, static=None):
        self.items, self.static = items, static

    def tree_flatten(self):
        return self.items, self.static

    @classmethod
    def tree_unflatten(cls, static, items):
        return cls(*items, static=static)


@dataclasses.dataclass(frozen=True)
class Plain:
    x: object


def check_a_numpy_rank_may_have_fortran_order(rank, size):
    for rows in (3, 9000):
        x = np.arange(rows * 4, dtype=np.float32).reshape(4, rows).T

        def calls(x):
            return tnt.sendrecv(x, (rank + 1) % size, (rank - 1) % size), tnt.allreduce(x)

        assert_close((jax.jit(calls) if rank else calls)(x), (x, size * x))


def check_registered_nodes_are_containers(rank, size):
    total = tnt.allreduce(Box(Layer(jnp.ones(2), jnp.tanh), None, Plain(1), static=[1]))
    layer, nothing, plain = total.items
    assert (layer.w.tolist(), layer.label, nothing, plain) == (
        [size] * 2,
        jnp.tanh,
        None,
        Plain(size),
    )
    sent = Box(Layer(np.arange(2)), static=("a", 1))
    assert_close(tnt.broadcast(None if rank else sent), sent)
    state = Layer(jnp.ones(()))
    assert tnt.allreduce(state, out=state) is state
    assert state.w == size
    with pytest.raises(tnt.MismatchError, match=r"Layer of w and static \('1',\)"):
        tnt.allreduce(Layer(1.0, str(rank)))
    state.norm = 1.0
    with pytest.raises(TypeError, match="attribute norm"):
        tnt.allreduce(state)
    unit = dataclasses.make_dataclass("Unit", ["name"], frozen=True)
    assert tnt.allreduce(Box(1.0, static=unit("km"))).items == (size,)
    with pytest.raises(tnt.MismatchError, match="name='km'"):
        tnt.allreduce(Box(1.0, static=unit("km" if rank else "m")))
    if rank:
        with pytest.raises(TypeError, match="Layer, which this rank cannot build"):
            tnt.broadcast(None)
    else:
        tnt.broadcast(Layer(1.0, jnp.tanh))


def as_numbers(leaf):
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf, np.float64)


def assert_pairs_with_eager_calls(call, x):
    """Rank 0 makes the call outside `jit`, and the others inside."""
    expected = call(x)
    found = (jax.jit(call) if tnt.get_rank() else call)(x)
    assert_close(jax.tree.map(as_numbers, found), jax.tree.map(as_numbers, expected))


def check_traced_calls_equal_eager_ones_and_pair_with_them(rank, size):
    rows = {"a": jnp.arange(15.0).reshape(5, 3) * rank, "b": Layer(jnp.full((5, 0), rank, "int8"))}
    x = [rows, jnp.int8(rank), jnp.bfloat16(rank), None]
    moved = [x, jnp.full(2, rank, jnp.float8_e4m3fn), jnp.array([rank > 0]), jax.random.key(rank)]
    moved.append(jax.random.split(moved[-1], (2, 3)))
    ring = (rank + 1) % size, (rank - 1) % size
    for call, value in [
        *((functools.partial(tnt.allreduce, op=op), x) for op in ("sum", "mean", "max", "or")),
        (functools.partial(tnt.broadcast, root=size - 1), moved),
        *((functools.partial(tnt.allgather, axis=axis), moved) for axis in (0, -1, None)),
        (functools.partial(tnt.reduce_scatter, op="mean"), rows),
        (tnt.alltoall, [rows, jax.random.split(jax.random.key(rank), 5)]),
        (functools.partial(tnt.scan, exclusive=True), x),
        (lambda x: tnt.sendrecv(x, *ring, tag=3), moved),
        (lambda x: tnt.sendrecv(x, *ring), jnp.full(1 << 20, rank)),
        (lambda x: tnt.sendrecv(x, rank, rank), jnp.full(1 << 20, rank)),
        (lambda x: tnt.sendrecv(x, ring[0] or None, ring[1] if rank else None), x),
        (tnt.allreduce, [jnp.full(i, 1.0 * rank) for i in range(40)]),
    ]:
        assert_pairs_with_eager_calls(call, value)
    assert jax.jit(lambda x: tnt.allreduce(Plain(x)).x)(1.0) == size
    assert jax.jit(tnt.TensorAllreducer(rows["a"]).allreduce)(jnp.ones((5, 3))).min() == size
    assert isinstance(tnt.jax.allreduce(1), jax.Array)


def check_inputs_that_are_needed_again_keep_their_values(rank, size):
    @jax.jit
    def step(x):
        y = 2 * x
        return tnt.allreduce([y, y, x]), y

    x = jnp.ones(3)
    assert_close((step(x), x), (([2 * size * x] * 2 + [size * x], 2 * x), np.ones(3)))


def check_a_result_reuses_its_inputs_memory(rank, size):
    x = jnp.ones(1 << 16) + 0
    address = x.unsafe_buffer_pointer()
    compiled = jax.jit(tnt.allreduce, donate_argnums=0).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes
    total = compiled(x)
    assert (total.unsafe_buffer_pointer(), total.min()) == (address, size)


def check_a_call_on_constants_runs_each_time(rank, size):
    @jax.jit
    def mean(rows):
        return tnt.allreduce(rows.sum()) / tnt.allreduce(len(rows))

    for lengths in [(4, 4), (2, 2), (4, 2)]:  # at last no rank traces, or only some do
        assert mean(jnp.ones(lengths[rank > 0], "bfloat16")) == 1
    assert mean(jnp.ones(2, "bfloat16")).dtype == "bfloat16"

    def gathered():
        with jax.ensure_compile_time_eval():
            return jnp.zeros(tnt.allreduce(1) + len(tnt.allgather_object(rank)))

    assert jax.jit(gathered)().shape == (2 * size,)
    # Without `jit`, the function itself runs each time.
    assert jax.grad(lambda x: x * len(tnt.allgather_object(rank)))(1.0) == size


def check_constants_are_never_narrowed_wrongly(rank, size):
    for constant, op in [
        (np.int64(2 * 10**9), "sum"),
        (2 * 10**9, "sum"),
        (np.array([1, -2 * 10**9]), "sum"),
        (np.uint64(4 * 10**9), "sum"),
        (50_000, "prod"),
        (np.int64(2**32), "max"),
        (np.float64(1e300), "max"),
    ]:
        step = jax.jit(lambda x, constant=constant, op=op: tnt.allreduce([x, constant], op)[1])
        with pytest.raises(ValueError, match=r"x\[1\] .* overflow .* jax_enable_x64"):
            step(1.0)
        with jax.enable_x64(True):
            assert np.array_equal(step(1.0), tnt.allreduce(constant, op))
    assert jax.jit(lambda: tnt.allreduce([2 * 10**9, np.inf], "max"))() == [2 * 10**9, np.inf]
    with jax.enable_x64(True), pytest.raises(ValueError, match="overflow"):
        jax.jit(lambda: tnt.allreduce(2**62))()


def check_calls_keep_their_order_and_run_though_unused(rank, size):
    @jax.jit
    def step(x):
        tnt.allreduce(x[0] @ x, name="first")
        tnt.barrier(name="second")
        jax.lax.scan(lambda carry, _: (carry, tnt.broadcast(x[0, 0], name="third")), 0, length=2)

    x, slow = jnp.ones((600, 600)), jax.jit(lambda x: x @ x @ x)
    for _ in range(3):
        if rank == 0:
            step(slow(x))  # returns before it runs, as its input is not ready
        else:
            tnt.allreduce(x[0], name="first")
            tnt.barrier(name="second")
            for _ in range(2):
                tnt.broadcast(x[0, 0], name="third")
        tnt.barrier(name="last")


def check_independent_calls_keep_their_order(rank, size):
    """XLA would run the calls whose inputs are ready first, and the ranks differ in those."""

    def step(x):
        inputs = [(x @ x @ x)[i, 0] if (i + rank) % 2 else x[i, 0] for i in range(12)]
        return [tnt.allreduce(each, name=str(i)) for i, each in enumerate(inputs)]

    step = jax.jit(step)
    expected = [sum(300**2 if (i + r) % 2 else 1 for r in range(size)) for i in range(12)]
    for _ in range(5):
        assert np.array_equal(step(jnp.ones((300, 300))), expected)


def check_threads_may_take_turns(rank, size):
    x = jnp.ones((600, 600))
    step = jax.jit(lambda x: tnt.allreduce((x @ x @ x)[0, 0] * 0 + 1))

    def count():
        return tnt.allreduce(np.float32(100))

    with ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            late = step(x) if rank else tnt.allreduce(np.float32(1))
            assert (pool.submit(count).result(), late) == (100 * size, size)
            late = pool.submit(step, x).result() if rank else tnt.allreduce(np.float32(1))
            assert (count(), late) == (100 * size, size)


def check_a_callback_may_make_a_call(rank, size):
    @jax.jit
    def step(x):
        total = tnt.allreduce((x @ x)[0, 0])
        return jax.pure_callback(lambda x: tnt.allreduce(np.asarray(x)), jax.typeof(total), total)

    assert step(jnp.ones((600, 600))) == 600 * size**2


def check_a_search_for_nan_repeats_no_call(rank, size):
    step = jax.jit(lambda x, y: (tnt.allreduce(x), jnp.log(y)))
    with jax.debug_nans():
        if rank:
            assert step(1.0, 1.0)[0] == size
        else:
            with pytest.raises(FloatingPointError, match="would repeat the call"):
                step(1.0, -1.0)
        assert step(10.0, 1.0)[0] == 10 * size


def check_what_cannot_be_traced_raises(rank, size):
    for function, error, words in [
        (lambda x: tnt.reduce(x), TypeError, "reduce cannot be used inside JAX's jit"),
        (lambda x: tnt.send(x, 0), TypeError, "send cannot be used inside JAX's jit"),
        (lambda x: tnt.recv(0), TypeError, "recv cannot.*ensure_compile_time_eval"),
        (lambda x: tnt.broadcast_object(1), TypeError, "broadcast_object cannot"),
        (lambda x: tnt.start(tnt.allreduce, x), TypeError, "request cannot be started"),
        (lambda x: tnt.allreduce(x, out=x), TypeError, "out= cannot be used"),
        (lambda x: tnt.sendrecv(x, 0, 0, out=x), TypeError, "out= cannot be used"),
        (lambda x: tnt.sendrecv(None, None, 0), TypeError, "x cannot be None"),
        (lambda x: tnt.sendrecv(x, size, 0), ValueError, "dest must be a rank"),
        (lambda x: tnt.alltoall(x, [2] + [0] * (size - 1)), TypeError, "takes no splits"),
        (lambda x: tnt.reduce_scatter(x[0]), ValueError, "no rows to cut"),
        (lambda x: tnt.allreduce([x > 0]), TypeError, r"x\[0\] is bool, which has no sum"),
        (lambda x: tnt.allreduce([x, jax.random.key(0)]), TypeError, r"x\[1\] holds random keys"),
        (lambda x: tnt.sendrecv([x, np.ma.ones(2)], 0, 0), TypeError, r"x\[1\] is a masked"),
        (lambda x: tnt.broadcast([x, "text"]), TypeError, r"x\[1\] is a str"),
        (lambda x: tnt.broadcast(x, size), ValueError, "root"),
        (lambda x: tnt.broadcast(None, (rank + 1) % size), TypeError, "must pass a value"),
    ]:
        with pytest.raises(error, match=words):
            jax.jit(function)(jnp.ones(2))
    # A jaxpr that another transform replays on narrower leaves would be read beyond their ends.
    (equation,) = [e for e in jax.make_jaxpr(tnt.allreduce)(jnp.ones(2)).eqns if e.effects]
    with pytest.raises(TypeError, match="was traced for"):
        equation.primitive.bind(jnp.ones(2, "bfloat16"), **equation.params)
    assert tnt.allreduce(1) == size


def check_a_dropped_group_is_not_kept(rank, size):
    group = tnt.Group(range(size))
    assert jax.jit(jax.grad(functools.partial(tnt.allreduce, group=group)))(1.0) == size
    kept = weakref.ref(group)
    del group
    jax.clear_caches()
    gc.collect()
    assert kept() is None


def check_no_tracer_is_kept(rank, size):
    with jax.checking_leaks():
        assert jax.jit(jax.grad(lambda x: tnt.allreduce(Layer(x)).w))(1.0) == size


def check_64_bits_reach_another_thread(rank, size):
    with jax.enable_x64(True):
        late = jax.jit(lambda x: (x @ x @ x)[0, :2])(jnp.ones((600, 600)))
        totals = jax.jit(tnt.allreduce)([late + 2**-20, late.astype(int) << 32, late * 1j])
        assert [each[0].item() / size for each in totals] == [
            600**2 + 2**-20,
            600**2 << 32,
            600**2 * 1j,
        ]


def check_a_function_serves_the_next_job(rank, size):
    x, step = jnp.ones((600, 600)), jax.jit(tnt.allreduce)
    step(x @ x), step(x @ x)
    tnt.finalize()  # which must wait for those
    tnt.init()
    assert step(x @ x).min() == 600 * size


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_traced_calls(ranks):
    run_checks(globals(), ranks)


def on_two_devices():
    jax.config.update("jax_num_cpu_devices", 2)
    mesh, by_device = jax.sharding.Mesh(np.array(jax.devices()), "d"), jax.P("d")
    each = jax.shard_map(tnt.allreduce, mesh=mesh, in_specs=by_device, out_specs=by_device)
    x = np.float32([1, 100])
    sharded = jax.device_put(x, jax.NamedSharding(mesh, by_device))
    for function, value in [
        (each, x),
        (jax.jit(each), x),
        (jax.jit(tnt.allreduce), sharded),
        (jax.vmap(tnt.allreduce), sharded),
    ]:
        with pytest.raises(ValueError, match="outside shard_map"):
            function(value)
    for device in (*jax.devices(), *jax.devices()):
        total = jax.jit(tnt.allreduce)(jax.device_put(x, device))
        assert (total.tolist(), total.device) == ([2, 200], device)


def test_a_function_on_several_devices_is_refused():
    testing.run(on_two_devices, 2, timeout=120)


def test_the_cache_of_compiled_functions_serves_the_next_run(tmp_path):
    script = write_script(
        tmp_path,
        f"""
        import sys, jax, tntcomm as tnt
        jax.config.update("jax_compilation_cache_dir", f"{tmp_path}/cache{{tnt.get_rank()}}")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        print(jax.jit(lambda x: tnt.allreduce(x, sys.argv[1]))(3.0 + tnt.get_rank()))
        """,
    )
    entries = []
    for op, result in [("sum", "7.0"), ("sum", "7.0"), ("max", "4.0")]:
        job = command_line("run", "-n", 2, script, op)
        assert job.stdout.split() == [result] * 2, job.stderr
        entries.append(len(list((tmp_path / "cache0").iterdir())))
    assert 0 < entries[0] == entries[1] < entries[2]


@pytest.mark.parametrize(
    ("release", "damage", "works"),
    [
        ((0, 9, 2), "", False),
        ((0, 99, 0), "del jax._src.effects.remat_allowed_effects", False),
        ((0, 99, 0), "del jax.interpreters.mlir.TokenSet", False),
        ((0, 99, 0), "", True),
    ],
)
def test_an_unknown_release_works_or_gets_a_clear_error(release, damage, works):
    source = f"""
import jax, tntcomm as tnt
jax.__version_info__ = {release}
{damage}
print(tnt.allreduce(jax.numpy.ones(())))
print(jax.jit(tnt.allreduce)(2.0))
"""
    command = [sys.executable, "-P", "-c", source]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.stdout.split() == ["1.0", "2.0"][: 1 + works], process.stderr
    assert ("Install a release from 0.10" in process.stderr) != works
