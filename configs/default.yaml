# What attach(model) uses when it is given no config.
default:
  enabled: true
  layers:
    leaves_only: true  # every leaf, and every module that owns parameters
  LogTensorStats:
    enabled: true
    tensors: [activation, weight, output, gradient, wgrad]
    stats: [min, max, mean, std, l2_norm, nan_count, inf_count]
