# One decode step of attention: rotate the new keys, append them to a paged cache, and attend to it.
hardware: ascend910b2
l2: running
inputs:
  positions: [299, 40]
  slots: [43, 168]  # block 0 and block 1, by the table below
  table: [[3, 2, 0], [1, -1, -1]]
  lengths: [300, 41]
steps:
  - kernel: rope
    params: {heads: 2, dim: 128, max_positions: 512, dtype: bf16}
    bind: {positions: positions, y: k}
  - kernel: kv_append
    params: {blocks: 4}
    bind: {k: k, slots: slots, k_cache: keys, v_cache: values}
  - kernel: paged_attention
    params: {heads: 8}
    bind: {k_cache: keys, v_cache: values, block_table: table, lengths: lengths}
