# For a run that blows up: where values grow or turn non-finite on each step, and a fuller picture
# of every layer now and then.
every_step:
  enabled: true
  layers:
    leaves_only: true
  LogTensorStats:
    enabled: true
    tensors: [output, gradient, wgrad]
    stats: [cur_amax, rms, nan_count, inf_count]

in_depth:
  enabled: true
  layers:
    leaves_only: true
  LogTensorStats:
    enabled: true
    tensors: [weight, output, gradient, wgrad]
    stats: [mean, std, rms, cur_amax, zeros%, dynamic_range, exponent_histogram]
    freq: 20
