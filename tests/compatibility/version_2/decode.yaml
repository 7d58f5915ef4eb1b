# One layer of decode on one chip, with random weights.
hardware: ascend910b2
l2: running
tensors:
  qkv_weight_scales:
    shape: [128]
    dtype: fp32
    layout: row
    init: random
    scale: 0.00098
    weight: true
  out_weight_scales:
    shape: [64]
    dtype: fp32
    layout: row
    init: random
    scale: 0.00098
    weight: true
  gate_up_weight_scales:
    shape: [256]
    dtype: fp32
    layout: row
    init: random
    scale: 0.00098
    weight: true
  down_weight_scales:
    shape: [64]
    dtype: fp32
    layout: row
    init: random
    scale: 0.0007
    weight: true
steps:
- name: attention_norm
  kernel: add_rmsnorm
  params:
    shape: [1, 64]
    dtype: bf16
    eps: 1.0e-05
  bind: {x: x, residual: residual, y: normed, sum: hidden}
- name: qkv_quantize
  kernel: quantize_per_token
  params:
    shape: [1, 64]
    dtype: bf16
    out_dtype: int8
  bind: {x: normed, q: qkv_codes, scale: qkv_scales}
- name: qkv
  kernel: quant_matmul
  params: {m: 1, n: 128, k: 64, dtype: int8, out_dtype: bf16, layout_b: col, scaling: per_token}
  bind: {a: qkv_codes, scale_a: qkv_scales, c: qkv, scale_b: qkv_weight_scales}
- name: split
  kernel: split
  params:
    shape: [1, 128]
    sizes: [64, 32, 32]
    dtype: bf16
  bind: {x: qkv, y0: q, y1: k, y2: v}
- name: q_rope
  kernel: rope
  params: {tokens: 1, heads: 4, dim: 16, max_positions: 8, dtype: bf16}
  bind:
    x:
      tensor: q
      shape: [1, 4, 16]
    cos: cos
    sin: sin
    positions: positions
    y: q_rotated
- name: k_rope
  kernel: rope
  params: {tokens: 1, heads: 2, dim: 16, max_positions: 8, dtype: bf16}
  bind:
    x:
      tensor: k
      shape: [1, 2, 16]
    cos: cos
    sin: sin
    positions: positions
    y: k_rotated
- name: kv_append
  kernel: kv_append
  params: {tokens: 1, kv_heads: 2, dim: 16, dtype: bf16, blocks: 1, block_size: 128}
  bind:
    k: k_rotated
    v:
      tensor: v
      shape: [1, 2, 16]
    slots: slots
    k_cache: k_cache
    v_cache: v_cache
- name: attention
  kernel: paged_attention
  params: {batch: 1, heads: 4, kv_heads: 2, dim: 16, dtype: bf16, blocks: 1, block_size: 128, seq_kv: 8}
  bind: {q: q_rotated, k_cache: k_cache, v_cache: v_cache, block_table: block_table, lengths: lengths, o: attended}
- name: out_quantize
  kernel: quantize_per_token
  params:
    shape: [1, 64]
    dtype: bf16
    out_dtype: int8
  bind:
    x:
      tensor: attended
      shape: [1, 64]
    q: out_codes
    scale: out_scales
- name: out
  kernel: quant_matmul
  params: {m: 1, n: 64, k: 64, dtype: int8, out_dtype: bf16, layout_b: col, scaling: per_token}
  bind: {a: out_codes, scale_a: out_scales, c: projected, scale_b: out_weight_scales}
- name: mlp_norm
  kernel: add_rmsnorm
  params:
    shape: [1, 64]
    dtype: bf16
    eps: 1.0e-05
  bind: {x: projected, residual: hidden, y: mlp_input, sum: next_residual}
- name: gate_up_quantize
  kernel: quantize_per_token
  params:
    shape: [1, 64]
    dtype: bf16
    out_dtype: int8
  bind: {x: mlp_input, q: gate_up_codes, scale: gate_up_scales}
- name: gate_up
  kernel: quant_matmul
  params: {m: 1, n: 256, k: 64, dtype: int8, out_dtype: bf16, layout_b: col, scaling: per_token}
  bind: {a: gate_up_codes, scale_a: gate_up_scales, c: gate_up, scale_b: gate_up_weight_scales}
- name: swiglu
  kernel: swiglu
  params:
    shape: [1, 256]
    dtype: bf16
  bind: {x: gate_up, y: gated}
- name: down_quantize
  kernel: quantize_per_token
  params:
    shape: [1, 128]
    dtype: bf16
    out_dtype: int8
  bind: {x: gated, q: down_codes, scale: down_scales}
- name: down
  kernel: quant_matmul
  params: {m: 1, n: 64, k: 128, dtype: int8, out_dtype: bf16, layout_b: col, scaling: per_token}
  bind: {a: down_codes, scale_a: down_scales, c: next_x, scale_b: down_weight_scales}
