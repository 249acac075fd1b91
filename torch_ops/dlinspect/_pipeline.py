"""What torch.distributed.pipelining does around a model. It tells the model of none of it, so the
stage is found on the call stack."""

from collections.abc import Callable
from typing import Any

from dlinspect._stack import callers_in

_MODULE = "torch.distributed.pipelining.stage"


def is_rehearsal() -> bool:
    """A stage first runs a forward and backward just to learn shapes, with gradients on."""
    return any(
        frame.f_code.co_name == "_forward_metadata_inference" for frame in callers_in(_MODULE)
    )


def calling_stage() -> Any:
    stages = (frame.f_locals.get("self") for frame in callers_in(_MODULE))
    return next((stage for stage in stages if hasattr(stage, "perform_reduce_grad")), None)


class AfterReduction:
    """A stage reduces and scales its weight gradients only after its last backward has ended."""

    def __init__(self, stage: Any, callback: Callable[[], None]) -> None:
        self._stage = stage
        self._reduce = stage.perform_reduce_grad
        self._callback: Callable[[], None] | None = callback
        stage.perform_reduce_grad = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._reduce(*args, **kwargs)
        if self._callback is not None:
            self._callback()
        return result

    def remove(self) -> None:
        self._callback = None
        if vars(self._stage).get("perform_reduce_grad") is self:
            self._stage.perform_reduce_grad = self._reduce
