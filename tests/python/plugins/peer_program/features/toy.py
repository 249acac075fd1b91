"""A plug-in written for nvdlfw-inspect: a namespace and two features."""

import nvdlfw_inspect.api as debug_api
from nvdlfw_inspect.base import BaseNamespaceAPI
from nvdlfw_inspect.debug_features.generic_feature_api import GenericConfigAPIMapper
from nvdlfw_inspect.debug_features.log_tensor_stats import LogTensorStats
from nvdlfw_inspect.logging import MetricLogger, enable_logging_at_current_step
from nvdlfw_inspect.registry import Registry, api_method
from nvdlfw_inspect.utils import append_parent_docstring, gather_along_first_dim


@Registry.register_feature(namespace="toy")
class Clamp(GenericConfigAPIMapper):
    """Clamps a tensor."""

    @api_method
    def transform(self, config, layer_name, **kwargs):
        debug_api.log_message(f"clamping with {sorted(config.items())}", layer_name)
        return kwargs["tensor"].clamp(-config["limit"], config["limit"])


@Registry.register_feature(namespace="toy")
@append_parent_docstring(parent=Clamp)
class Positives(LogTensorStats):
    """Counts the positive elements of all ranks."""

    @api_method
    def count(self, config, layer_name, **kwargs):
        step = debug_api.DEBUG_MANAGER._trainer_iteration_count
        if enable_logging_at_current_step(step, 1, 0, 0, config["start_end_list"]):
            signs, _ = gather_along_first_dim((kwargs["tensor"] > 0).float(), None)
            MetricLogger.log_scalar(f"{layer_name}_{config['tensor']}_positives", signs.sum(), step)


class Defaults:
    def transform(self, config, layer_name, **kwargs):
        return kwargs["tensor"]


@Registry.register_namespace_api(namespace="toy")
class Toy(BaseNamespaceAPI):
    def __init__(self):
        super().__init__()
        self._default_api_impl = Defaults()
        self._cacheable_api_kwargs_map = {"transform": ["tensor_name"]}

    def input_assertions_hook(self, api_name, **kwargs):
        assert "tensor" in kwargs

    def routing_condition(self, api_name, config, layer_name, feature_obj, **kwargs):
        return feature_obj.parse_config_and_api(config, tensor_parsing=True, **kwargs)

    def output_assertions_hook(self, api_name, ret, **kwargs):
        assert (ret is None) == (api_name == "count")

    def is_multiple_feature_invocation_allowed(self, api_name):
        return False

    def step(self):
        MetricLogger.log_scalar("counter", 1, debug_api.DEBUG_MANAGER._trainer_iteration_count)
