"""What tntcomm needs of the private names of PyTorch's compiler. Tested with 2.14 to 2.16."""

from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._library.effects import EffectType

from tntcomm._runtime.imports import once_imported

_IS_2_14 = torch.__version__ < "2.15"


def _mend_order_of_effects(inductor: Any) -> None:
    """In 2.14, Inductor files an effect's dependency under the wrong name, and so reorders it."""
    with_effects = torch.ops.higher_order.with_effects
    lower = inductor.lowerings[with_effects]

    def lower_in_order(token: Any, operator: Any, *arguments: Any, **keywords: Any) -> Any:
        graph = inductor.V.graph
        count, earlier = len(graph.operations), graph.effectful_ops.get(EffectType.ORDERED)
        result = lower(token, operator, *arguments, **keywords)
        for step in graph.operations[count:] if earlier and operator.namespace == "tntcomm" else ():
            graph.additional_buffer_deps[step.get_operation_name()].add(earlier.get_name())
        return result

    inductor.lowerings[with_effects] = lower_in_order


def keep_in_order(*operators: Any) -> None:
    """The compiler then neither drops, merges nor reorders their calls."""
    for operator in operators:
        operator.register_effect(EffectType.ORDERED)
    if _IS_2_14:
        once_imported("torch._inductor.lowering", _mend_order_of_effects)


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def is_transforming() -> bool:
    in_dual_level = torch.autograd.forward_ad._current_level >= 0
    return bool(in_dual_level or torch._C._are_functorch_transforms_active())


def is_compiling_full_graph() -> bool:
    return bool(InstructionTranslator.current_tx().one_graph)


def obstacle_to_effects() -> str | None:
    """Return why the compiler would fail on an effect here, or repeat it, or else None."""
    if torch._functorch.config.activation_memory_budget < 1:
        return "under an activation_memory_budget, the compiler would repeat it"
    for tracer in InstructionTranslator.current_tx().output.tracers[1:]:
        region = str(tracer.source_target)
        if "checkpoint" in region and _IS_2_14:
            return "inside `checkpoint` it needs PyTorch 2.15 or later"
        if "checkpoint" not in region and "autograd" not in region:
            return f"it must be outside of {region}"
    return None
