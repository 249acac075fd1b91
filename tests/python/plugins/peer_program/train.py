"""A program written for nvdlfw-inspect. usage: train.py LOG_DIR RANK RANKS"""

import sys
from pathlib import Path

import nvdlfw_inspect.api as debug_api
import torch
import torch.distributed as dist
from nvdlfw_inspect.config_manager import ConfigManager
from torch import nn

HERE = Path(__file__).parent
log_dir, rank, ranks = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])


class Layer(nn.Linear):
    def forward(self, x):
        group = debug_api.get_tensor_reduction_group()

        def log(tensor, name):
            return debug_api.log_tensor_stats(
                self.name, tensor=tensor.detach(), tensor_name=name, reduction_group=group
            )

        stats = log(x, "activation")
        print(
            self.name, {name: (round(v.item(), 3), v.dtype, v.shape) for name, v in stats.items()}
        )
        y = debug_api.toy.transform(self.name, tensor=super().forward(x), tensor_name="output")
        debug_api.toy.count(self.name, tensor=y, tensor_name="output")
        y.register_hook(lambda gradient: (log(gradient, "gradient"), None)[1])
        return y


if ranks > 1:
    dist.init_process_group("gloo", f"file://{log_dir}/store", rank=rank, world_size=ranks)
debug_api.initialize(
    str(HERE / "config.yaml"), [str(HERE / "features")], log_dir=log_dir, init_training_step=2
)
if ranks > 1:
    debug_api.set_tensor_reduction_group(dist.group.WORLD)
torch.manual_seed(0)
blocks = nn.ModuleList(nn.ModuleDict({"fc1": Layer(4, 4), "gate": Layer(4, 4)}) for _ in range(2))
blocks[1].layer_number = 7
model = nn.ModuleDict({"blocks": blocks})
debug_api.infer_and_assign_layer_names([model])
print([getattr(module, "name", None) for module in model.modules()])
print(ConfigManager.get_config_for_layer("model.fc1"), ConfigManager.get_config_for_layer("other"))

torch.manual_seed(rank)
for _ in range(5):
    x = torch.randn(3, 4)
    for block in blocks:
        x = block.fc1(x) + block.gate(x)
    x.square().sum().backward()
    debug_api.step()
debug_api.end_debug()
print(debug_api.DEBUG_MANAGER)
