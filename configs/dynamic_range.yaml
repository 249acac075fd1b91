# How many binades the inputs of each GEMM span, as a whole and within blocks of 32. E4M3 covers
# about 18 and E5M2 about 32.
dynamic_range:
  enabled: true
  layers:
    layer_name_regex_pattern: '(_proj|\.c_attn|\.c_fc|\.linear_(qkv|fc1|fc2))$'
  LogTensorStats:
    enabled: true
    tensors: [activation, weight, gradient]
    stats:
      - cur_amax
      - dynamic_range
      - max_blockwise_dynamic_range: {block_size: 32, dims: 1}
      - exponent_histogram
    freq: 50
