"""Everything that an inspector puts on a model."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import nn

from dlinspect import _updates
from dlinspect._backward_end import BackwardEnd
from dlinspect._callbacks import Callback, LastOfStep
from dlinspect._experiment import Experiment
from dlinspect._gradients import EagerGradients
from dlinspect._layer_hooks import WithWeights, hook_layer
from dlinspect._module_hooks import ModuleHooks
from dlinspect._native import native
from dlinspect._observer import Observer, as_one
from dlinspect._parameters import Parameters, ParameterSlot
from dlinspect._passes import EnterRoot, LeaveRoot, Passes
from dlinspect._ranks import Ranks
from dlinspect._slot import Slot

if TYPE_CHECKING:
    from dlinspect._plugins import Plugins

_UPDATED_FIRST = (
    "the weights changed between the forward and the end of the step, so weight is logged as "
    "updated; call inspector.step() before optimizer.step(), or pass optimizer= to attach"
)
_NO_BACKWARD = (
    "a step had gradients but no backward was seen (as with compiled autograd, or parameters that "
    "were replaced or unfrozen). In such steps wgrad is read after any clipping or unscaling; call "
    "inspector.step() before those"
)
_JOIN = (
    "DDP's join() lets ranks take different numbers of steps, which breaks the merge's collectives "
    "and the job with them; pass merge=False to attach"
)


def require_hookable(model: native.Model, selection: native.Selection) -> None:
    modules = model.modules
    hooked = [of for of, cast in selection.slots() if cast or not of.parameter]
    for of in hooked + [dump.of for dump in selection.dumps if dump.of.tensor != "wgrad"]:
        if isinstance(modules[of.owner], torch.jit.ScriptModule):
            raise TypeError(
                f'cannot watch the {of.tensor} of "{of.layer}": a TorchScript module takes no '
                "hooks. Attach to the model before scripting, use dlinspect.for_export, or select "
                "only the layers around it"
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
    def __init__(
        self,
        capture: native.Capture,
        selection: native.Selection,
        ranks: Ranks,
        roots: list[nn.Module],
        plugins: "Plugins | None",
    ) -> None:
        self.passes = Passes()
        self._parameters = Parameters(capture, ranks)
        self.updates = _updates.Updates(self._parameters)
        self._backward_end: BackwardEnd | None = None
        self._capture = capture
        self._roots = roots
        self._merges = ranks.group is not None
        self._slots: list[Slot] = []
        self._on_host: list[tuple[Slot, nn.Module]] = []
        self._refusals: dict[str, str] = {}
        self._notices: dict[str, bool] = {}  # whether each has been reported
        self._hooks = ModuleHooks()
        self._gradients = EagerGradients()
        self._held: list[LastOfStep] = []
        self.experiment = Experiment(capture, selection, ranks, self._refusals, plugins)
        self._is_experiment_on_host = False

    def install(
        self, model: native.Model, selection: native.Selection, follows_backward: bool
    ) -> None:
        modules = model.modules
        devices = likely_devices(modules)
        self.experiment.install(modules, self._hooks, self.passes)
        observers = [*self._make_slots(selection, modules, devices), *self.experiment.observers]
        self._place(observers, modules)
        device = next((d for d in devices if d.type == "cuda"), devices[0])
        self.experiment.settle_on(device)
        self._is_experiment_on_host = device.type == "cpu"
        # Last, so that they enclose the root's own slots.
        for root in model.roots() if observers or self.experiment.linears else ():
            if not isinstance(root, torch.jit.ScriptModule):
                self._hooks.before(root, EnterRoot(self.passes))
                self._hooks.after(root, LeaveRoot(self.passes, self._after_forward), always=True)
        if follows_backward:
            self._backward_end = BackwardEnd(self._parameters, self._roots)

    def _make_slots(
        self, selection: native.Selection, modules: list[nn.Module], devices: list[torch.device]
    ) -> Iterator[tuple[native.NamedTensor, Slot]]:
        for index, (of, cast) in zip(self._capture.local_slots, selection.slots(), strict=True):
            label, device = f'{of.tensor} of "{of.layer}"', devices[of.owner]
            slot = Slot(self._capture, index, label, device, self._refusals, self._merges)
            slot.measure(cast, self.experiment.scaling.control(cast, of.layer, of.tensor))
            self._slots.append(slot)
            if not slot.on_gpu:
                self._on_host.append((slot, modules[of.owner]))
            yield of, slot

    def _place(
        self, observers: list[tuple[native.NamedTensor, Observer]], modules: list[nn.Module]
    ) -> None:
        in_calls: dict[int, dict[str, list[Observer]]] = {}
        of_weights: dict[int, dict[str, list[Observer]]] = {}
        for of, observer in observers:
            if of.tensor == "wgrad" and isinstance(observer, Callback):
                self._held.append(observer := LastOfStep(observer))
            entry = ParameterSlot(observer, modules[of.owner], of.parameter)
            if of.tensor == "wgrad":
                self._parameters.gradients.append(entry)
            elif of.tensor in _updates.TENSORS:
                self.updates.slots.append((of.tensor, entry))
            elif of.tensor != "weight":
                in_calls.setdefault(of.owner, {}).setdefault(of.tensor, []).append(observer)
            elif isinstance(observer, Slot) and not observer.cast:
                self._parameters.weights.append(entry)
            else:  # a cast depends on the whole tensor, so shards will not do
                of_weights.setdefault(of.owner, {}).setdefault(of.parameter, []).append(observer)

        for owner, by_tensor in in_calls.items():
            joined = {tensor: as_one(some) for tensor, some in by_tensor.items()}
            hook_layer(self._hooks, modules[owner], joined, self.passes, self._gradients)
        for owner, by_name in of_weights.items():
            joined = {name: as_one(some) for name, some in by_name.items()}
            self._hooks.just_before(modules[owner], WithWeights(joined, self.passes))

    def has_trained(self) -> bool:
        """Whether this step has had a training forward or a backward."""
        return self.passes.has_trained or bool(self._backward_end and self._backward_end.has_run)

    def _after_forward(self) -> None:
        self._parameters.note_forward()
        if self._backward_end is not None:
            self._backward_end.follow_calling_stage()

    def end_step(self) -> None:
        self._observe_parameters()
        for held in self._held:
            held.deliver()
        self.experiment.end_step()

    def _observe_parameters(self) -> None:
        parameters = self._parameters
        if not parameters.observe_weights():
            self._notices.setdefault(_UPDATED_FIRST, False)
        taken = parameters.has_gradients or parameters.graph_takes_gradients
        if not taken and parameters.observe_gradients() and self._backward_end is not None:
            self._backward_end.rehook()
            self._notices.setdefault(_NO_BACKWARD, False)
        joins = (getattr(vars(root).get("_join_config"), "enable", False) for root in self._roots)
        if self._merges and any(joins):
            self._notices.setdefault(_JOIN, False)

    def begin_step(self, schedule_changed: bool) -> None:
        self.passes.reset()
        self.passes.has_trained = self._parameters.has_gradients = False
        if self._backward_end is not None:
            self._backward_end.has_run = False
        self._gradients.end_step()
        for slot in self._slots if schedule_changed else ():
            slot.due = self._capture.is_due(slot.index)
        self.experiment.begin_step(self._capture.step)
        if (self._on_host or self._is_experiment_on_host) and torch.cuda.is_initialized():
            self._follow_model_to_gpu()

    def _follow_model_to_gpu(self) -> None:
        """Slots that have not fired move too, as a second arena makes each merge wait."""
        on_host, self._on_host = self._on_host, []
        fallback = _device_of(self._roots[0])
        for slot, module in on_host:
            device = _device_of(module) or fallback
            if not slot.on_gpu and device is not None:
                slot.move(device)
        self._capture.drop_unused_host_arena()
        if self._is_experiment_on_host and fallback is not None and fallback.type == "cuda":
            self.experiment.settle_on(fallback)
        self._is_experiment_on_host = False

    def take_warnings(self) -> list[str]:
        labels_by_reason: dict[str, list[str]] = {}
        for label in list(self._refusals):
            labels_by_reason.setdefault(self._refusals.pop(label), []).append(label)
        notices = [notice for notice, reported in self._notices.items() if not reported]
        self._notices.update(dict.fromkeys(notices, True))
        notices += self.experiment.warnings
        self.experiment.warnings = []
        return notices + [
            f"the {labels[0]}{f' (and {len(labels) - 1} more)' if labels[1:] else ''} is not "
            f"logged: {reason}"
            for reason, labels in labels_by_reason.items()
        ]

    def remove(self) -> None:
        self._hooks.remove()
        self.experiment.close()
        if self._backward_end is not None:
            self._backward_end.remove()
        self._gradients.remove()
