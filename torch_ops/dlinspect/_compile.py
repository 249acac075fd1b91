"""Settles how torch.compile treats hooks."""

from typing import Any

import torch._dynamo
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import FrameAction, FrameExecStrategy

from dlinspect._errors import warn

_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")  # 2.16 has none

# Higher-order operators whose bodies may not write to a tensor from outside, as `observe` does.
_PURE_REGIONS = {
    "cond": "torch.cond",
    "while_loop": "torch.while_loop",
    "map_impl": "map",
    "scan": "scan",
    "invoke_subgraph": "nested_compile_region",
}


@torch.compiler.assume_constant_result
def refuse_in_pure_region() -> bool:
    """Runs while Dynamo traces a hook. If the layer cannot be observed there, warns and says so."""
    try:
        tracer = InstructionTranslator.current_tx().output.current_tracer
    except AttributeError:  # some other tracer
        return False
    for _, operator in tracer.source_fn_stack:
        region = _PURE_REGIONS.get(getattr(operator, "__name__", ""))
        if region is not None:
            warn([f"calls inside {region} are not logged; select the layers around it"])
            return True
    return False


def is_exporting() -> bool:
    """In PyTorch 2.11 Dynamo takes `torch.compiler.is_exporting()` to be true in any trace."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def run_eagerly_unless_inlined(function: Any) -> None:
    """A hook on the compiled module itself is outside its graph, and would get its own."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


class HookGuards:
    """By default Dynamo does not check a module's hooks before it reuses a graph.

    A watched block would then run the graph of an unwatched one, or the graph from before `attach`,
    and log nothing. The setting is global, so it holds while any inspector is open.
    """

    _holders = 0
    _saved = True

    def __init__(self) -> None:
        config = torch._dynamo.config
        if HookGuards._holders == 0:
            HookGuards._saved = config.skip_nnmodule_hook_guards
        HookGuards._holders += 1
        if config.skip_nnmodule_hook_guards:
            config.skip_nnmodule_hook_guards = False
            # What was compiled so far lacks the checks.
            torch._dynamo.reset_code_caches()

    def remove(self) -> None:
        HookGuards._holders -= 1
        if HookGuards._holders == 0:
            torch._dynamo.config.skip_nnmodule_hook_guards = HookGuards._saved
