# The six classic statistics of every attention and MLP projection, on every step.
# The pattern knows the names of Llama-style models, GPT-2 and Megatron.
projections:
  enabled: true
  layers:
    layer_name_regex_pattern: '(_proj|\.c_attn|\.c_fc|\.linear_(qkv|fc1|fc2))$'
  LogTensorStats:
    enabled: true
    tensors: [activation, weight, gradient]
    stats: [min, max, mean, std, l1_norm, l2_norm]
