"""What tntcomm needs of PyTorch's private names. Tested with 2.14, 2.15 and 2.16."""

from typing import Any

import torch
import torch.distributed as dist

Backend, Work = torch._C._distributed_c10d.Backend, torch._C._distributed_c10d.Work

_NEEDED = (
    "Tensor.__dlpack_c_exchange_api__",
    "_C._distributed_c10d._DistributedBackendOptions.process_group",
    "_C._dispatch_get_all_op_names",
    "_C._increment_version",
    "distributed.ProcessGroup.gather_single",
    "distributed.distributed_c10d.SHRINK_ABORT",
    "distributed.distributed_c10d._finalize_shrunk_group",
)


def check_release() -> None:
    if torch.__version__ < "2.14":  # it compares as a version
        raise RuntimeError(
            f"the tntcomm backend needs PyTorch 2.14 or later, and this is {torch.__version__}; "
            "run `pip install 'torch>=2.14'`. Tensors work in tntcomm's own functions as it is."
        )
    for path in _NEEDED:
        found = torch
        for name in path.split("."):
            found = getattr(found, name, None)
        if found is None:
            raise RuntimeError(
                f"PyTorch {torch.__version__} lacks torch.{path}, which the tntcomm backend needs; "
                "upgrade tntcomm, or run `pip install 'torch>=2.14,<2.17'`"
            )


def is_shared(store: Any) -> bool:
    """Whether other processes can see the store."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return not isinstance(store, dist.HashStore)
