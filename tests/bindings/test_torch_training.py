"""PyTorch's own ways of training give Gloo's results."""

import contextlib
import functools
import os
import tempfile

import pytest
from torch_jobs import checks_in, run_checks

import tntcomm as tnt

torch = pytest.importorskip("torch")
dist, nn = torch.distributed, torch.nn
WORDS, WIDTH, STEPS = 31, 16, 5


class Transformer(nn.Module):
    """It has tied weights, buffers, and a layer that only some ranks use."""

    def __init__(self, has_spare=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.norm = nn.Embedding(WORDS, WIDTH), nn.BatchNorm1d(6)
        layers = [nn.TransformerEncoderLayer(WIDTH, 2, 32, 0, batch_first=True) for _ in range(2)]
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(WIDTH, WORDS)
        self.head.weight = self.embedding.weight
        self.spare = nn.ModuleList([nn.Linear(WIDTH, WIDTH) for _ in range(2 * has_spare)])

    def forward(self, words):
        x = self.layers(self.norm(self.embedding(words)))
        return self.head(self.spare[0](x) if self.spare and dist.get_rank() else x)


def train(model, steps=STEPS, accumulates=False):
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    random = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(steps):
        for context in [model.no_sync] if accumulates else []:
            with context():
                model(torch.randint(WORDS, (4, 6), generator=random)).mean().backward()
        words = torch.randint(WORDS, (4, 6), generator=random)
        nn.functional.cross_entropy(
            model(words).flatten(0, 1), words.roll(1, 1).flatten()
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def whole_state(model):
    state = model.state_dict().items()
    return {name: x.full_tensor() if hasattr(x, "full_tensor") else x for name, x in state}


def assert_as_gloo(gloo, trained, tolerance=1e-5):
    ours, theirs = (whole_state(trained(group)) for group in (dist.group.WORLD, gloo))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
    (bias,) = [value for name, value in ours.items() if name.endswith("head.bias")]
    assert (bias - Transformer().head.bias).abs().max() > 1e-3


def ddp(group, model=None, **options):
    return nn.parallel.DistributedDataParallel(
        model or Transformer(), process_group=group, bucket_cap_mb=0.004, **options
    )


def mesh_of(group):
    return dist.device_mesh.DeviceMesh.from_group(group, "cpu")


def fsdp(group):
    from torch.distributed.fsdp import fully_shard

    model, mesh = Transformer(), mesh_of(group)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def check_ddp(gloo):
    assert_as_gloo(gloo, lambda group: train(ddp(group, gradient_as_bucket_view=True)))
    assert_as_gloo(gloo, lambda group: train(ddp(group, static_graph=True)))
    assert_as_gloo(gloo, lambda group: train(ddp(group), accumulates=True))
    assert_as_gloo(gloo, lambda g: train(ddp(g, Transformer(True), find_unused_parameters=True)))


def check_compiled_ddp(gloo):
    compiled = torch.compile(nn.parallel.DistributedDataParallel(nn.Linear(2, 1)), backend="eager")
    for _ in range(3):
        compiled.zero_grad()
        compiled(torch.full([2], float(dist.get_rank()))).sum().backward()
        assert next(compiled.parameters()).grad.unique() == (dist.get_world_size() - 1) / 2


def check_ddp_in_bfloat16(gloo):
    """Sums of more than two round by their order."""
    tolerance = 0 if dist.get_world_size() == 2 else 0.05
    assert_as_gloo(gloo, lambda group: train(ddp(group, Transformer().bfloat16())), tolerance)


def check_ddp_with_sparse_gradients(gloo):
    def trained(group):
        model = Transformer()
        model.embedding = nn.Embedding(WORDS, WIDTH, sparse=True)
        return train(ddp(group, model))

    assert_as_gloo(gloo, trained)


def check_join(gloo):
    from torch.distributed.algorithms.join import Join

    def trained(group):
        with Join([model := ddp(group)]):
            return train(model, 3 + 2 * dist.get_rank())

    assert_as_gloo(gloo, trained)


def check_powersgd(gloo):
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    def hook(state, bucket):
        future = power.powerSGD_hook(state, bucket)
        if state.process_group is gloo:  # where the calls of two buckets could cross
            future.wait()
        return future

    def trained(group):
        model = ddp(group)
        model.register_comm_hook(power.PowerSGDState(group, 2, 2, min_compression_rate=1), hook)
        return train(model)

    assert_as_gloo(gloo, trained, 1e-4)


def check_fp16_hooks(gloo):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
    from torch.distributed.algorithms.join import Join

    def with_built_in(group):
        model = ddp(group)
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        with Join([model]):
            return train(model, 3 + dist.get_rank())

    def with_pythons(group):
        (model := ddp(group)).register_comm_hook(group, fp16_compress_hook)
        return train(model)

    for trained in (with_built_in, with_pythons):
        assert_as_gloo(gloo, trained, 1e-5 if dist.get_world_size() == 2 else 1e-2)


def check_fsdp(gloo):
    assert_as_gloo(gloo, lambda group: train(fsdp(group)))


def check_dtensors(gloo):
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

    mesh = dist.device_mesh.init_device_mesh("cpu", (1, dist.get_world_size()))
    whole = torch.arange(35.0).reshape(5, 7)
    x = distribute_tensor(whole, mesh, [Replicate(), Shard(0)]).redistribute(
        mesh, [Shard(0), Shard(1)]
    )
    product = x @ x.T
    assert Partial() in product.placements
    for placement in (Shard(0), Replicate()):
        assert product.redistribute(mesh, [placement] * 2).full_tensor().equal(whole @ whole.T)
    from torch.distributed import _functional_collectives as functional

    pending = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
    dist.all_reduce(pending)
    assert pending.tolist() == [dist.get_world_size() ** 2] * 2
    operators, size = torch.ops._c10d_functional, dist.get_world_size()
    name, out = dist.group.WORLD.group_name, torch.zeros(size)
    operators.wait_tensor(operators.all_gather_into_tensor_out(torch.ones(1), size, name, out=out))
    assert out.tolist() == [1] * size


def check_distributed_checkpoints(gloo):
    from torch.distributed import checkpoint

    saved = train(fsdp(dist.group.WORLD))
    with tempfile.TemporaryDirectory() if dist.get_rank() == 0 else contextlib.nullcontext() as own:
        folder = tnt.broadcast_object(own)
        for save in (checkpoint.save, lambda *a, **k: checkpoint.async_save(*a, **k).result()):
            state = {name: x for name, x in saved.state_dict().items() if "norm.r" not in name}
            save(state, checkpoint_id=folder)
            loaded = fsdp(dist.group.WORLD)
            checkpoint.load(
                {name: loaded.state_dict()[name] for name in state}, checkpoint_id=folder
            )
            ours, theirs = whole_state(loaded), whole_state(saved)
            assert all(ours[name].equal(theirs[name]) for name in state)


def check_keras(gloo):
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    def fitted(x):
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.Input([3]), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)]
        )
        model.compile("sgd", "mse")
        model.fit(x, x.sum(1), batch_size=len(x), epochs=3, shuffle=False, verbose=0)
        return model.get_weights()

    x = torch.rand(12, 3, generator=torch.Generator().manual_seed(0)).numpy()
    together = fitted(x[dist.get_rank() :: dist.get_world_size()])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "is_initialized", functools.partial(bool))
        torch.testing.assert_close(together, fitted(x), rtol=0, atol=1e-5)
    with pytest.raises(ImportError, match=r'init_process_group\("tntcomm"\)'):
        _ = tnt.keras


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_training(ranks):
    run_checks(checks_in(globals()), ranks)
