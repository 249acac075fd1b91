"""Hooks modules in such a way that copies and pickles of the model come out clean."""

from collections import OrderedDict
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from dlinspect._compile import run_eagerly_unless_inlined

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
_OPTION_TABLES = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


class Hook:
    """The base of all our module hooks. Itself it does nothing, and any copy of a hook is one."""

    def __init_subclass__(cls) -> None:
        run_eagerly_unless_inlined(cls.__call__)

    def __call__(self, module: nn.Module, args: Any, extra: Any = None, /) -> Any:
        return None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # For classes that copy themselves without asking `__getstate__`.
        return Hook, ()


def _our_hook_ids(attributes: dict[str, Any]) -> set[int]:
    tables = (attributes.get(name, {}) for name in _HOOK_TABLES)
    return {key for table in tables for key, hook in table.items() if isinstance(hook, Hook)}


class _StateWithoutHooks:
    """A module's own `__getstate__`, which `copy` and `pickle` prefer to that of its class."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self) -> Any:
        state = type(self.module).__getstate__(self.module)
        if not isinstance(state, dict):
            return state
        state = {name: value for name, value in state.items() if value is not self}
        ours = _our_hook_ids(state)
        for name in state.keys() & (*_HOOK_TABLES, *_OPTION_TABLES):
            state[name] = OrderedDict(item for item in state[name].items() if item[0] not in ours)
        return state


class ModuleHooks:
    def __init__(self) -> None:
        self._installed: list[tuple[nn.Module, RemovableHandle]] = []

    # Ours are the outermost hooks on both sides, so they see a layer as its caller does: before
    # tensor parallelism shards the input, and after it has reduced the output.

    def before(self, module: nn.Module, hook: Hook) -> None:
        self._note(module, module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))

    def after(self, module: nn.Module, hook: Hook, always: bool = False) -> None:
        """With `always`, Dynamo guards on the hook's id, so equal blocks cannot share a graph."""
        self._note(module, module.register_forward_hook(hook, always_call=always))

    def _note(self, module: nn.Module, handle: RemovableHandle) -> None:
        self._installed.append((module, handle))
        vars(module).setdefault("__getstate__", _StateWithoutHooks(module))

    def remove(self) -> None:
        while self._installed:
            module, handle = self._installed.pop()
            handle.remove()
            attributes = vars(module)
            is_ours = isinstance(attributes.get("__getstate__"), _StateWithoutHooks)
            if is_ours and not _our_hook_ids(attributes):
                del attributes["__getstate__"]
