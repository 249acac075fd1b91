linear_layers:
  enabled: True
  layers:
    layer_name_regex_pattern: fc\d
  LogTensorStats:
    enabled: True
    tensors_struct:
      - tensor: activation
        stats: [min, MAX, mean, std, l1_norm, l2_norm]
        freq: 2
        start_step: 3
      - tensor: gradient
        stats: [l2_norm]
        start_step: 2
        end_step: 3
  toy:
    Clamp:
      enabled: True
      tensors_struct:
        - {tensor: output, limit: 0.25}
    Positives:
      enabled: True
      tensors: [output]
      start_end_list: [[2, 4]]
