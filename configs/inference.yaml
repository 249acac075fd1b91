# The range of every layer's output, for a model that for_export prepares.
outputs:
  enabled: true
  layers:
    leaves_only: true
  LogTensorStats:
    enabled: true
    tensors: [output]
    stats: [min, max, std, numel]
