"""Everything that an inspector puts on a model."""

import torch
from torch import nn

from dlinspect._gradients import EagerGradients
from dlinspect._layer_hooks import hook_layer
from dlinspect._module_hooks import ModuleHooks
from dlinspect._native import native
from dlinspect._parameters import Parameters, ParameterSlot
from dlinspect._passes import EnterRoot, LeaveRoot, Passes
from dlinspect._ranks import Ranks
from dlinspect._slot import Slot


def require_hookable(model: native.Model, selection: native.Selection) -> None:
    modules = model.modules
    for layer, tensor, index, parameter in selection.sources():
        if not parameter and isinstance(modules[index], torch.jit.ScriptModule):
            raise TypeError(
                f'cannot watch the {tensor} of "{layer}": a TorchScript module takes no hooks. '
                "Attach to the model before scripting, use dlinspect.for_export, or select only "
                "the layers around it"
            )


def _device_of(module: nn.Module) -> torch.device | None:
    devices = (parameter.device for parameter in module.parameters())
    return next((device for device in devices if device.type in ("cpu", "cuda")), None)


def likely_devices(modules: list[nn.Module]) -> list[torch.device]:
    """Eager hooks follow their tensors to any device, but compiled ones keep their first state."""
    devices = []
    device = torch.device("cpu")
    for module in modules:
        device = _device_of(module) or device
        devices.append(device)
    return devices


class Watch:
    def __init__(self, capture: native.Capture, ranks: Ranks) -> None:
        self.passes = Passes()
        self.parameters = Parameters(capture, ranks)
        self._capture = capture
        self._merges = ranks.group is not None
        self._slots: list[Slot] = []
        self._refusals: dict[str, str] = {}
        self._hooks = ModuleHooks()
        self._gradients = EagerGradients()

    def install(self, model: native.Model, selection: native.Selection) -> None:
        modules = model.modules
        devices = likely_devices(modules)
        layers: dict[int, dict[str, Slot]] = {}
        sources = zip(self._capture.local_slots, selection.sources(), strict=True)
        for index, (layer, tensor, owner, parameter) in sources:
            label = f'{tensor} of "{layer}"'
            slot = Slot(self._capture, index, label, devices[owner], self._refusals, self._merges)
            self._slots.append(slot)
            if tensor == "weight":
                self.parameters.weights.append(ParameterSlot(slot, modules[owner], parameter))
            elif tensor == "wgrad":
                self.parameters.gradients.append(ParameterSlot(slot, modules[owner], parameter))
            else:
                layers.setdefault(owner, {})[tensor] = slot

        for owner, slots in layers.items():
            hook_layer(self._hooks, modules[owner], slots, self.passes, self._gradients)
        # Last, so that they enclose the root's own slots.
        for root in model.roots() if layers else ():
            if not isinstance(root, torch.jit.ScriptModule):
                self._hooks.before(root, EnterRoot(self.passes))
                self._hooks.after(root, LeaveRoot(self.passes), always=True)

    def begin_step(self, schedule_changed: bool) -> None:
        self.passes.reset()
        self.parameters.has_gradients = False
        self._gradients.end_step()
        for slot in self._slots if schedule_changed else ():
            slot.due = self._capture.is_due(slot.index)

    def take_warnings(self) -> list[str]:
        labels_by_reason: dict[str, list[str]] = {}
        for label in list(self._refusals):
            labels_by_reason.setdefault(self._refusals.pop(label), []).append(label)
        return [
            f"the {labels[0]}{f' (and {len(labels) - 1} more)' if labels[1:] else ''} is not "
            f"logged: {reason}"
            for reason, labels in labels_by_reason.items()
        ]

    def remove(self) -> None:
        self._hooks.remove()
        self._gradients.end_step()
