# The teaching chip with latencies. A result is ready this many cycles after its instruction leaves the pipe, and the
# next instruction does not wait for that unless it needs the result. Every figure is assumed.
format_version: 1
base: textbook
name: textbook_latency
description: The teaching chip, with latencies to hide
measured: false

vector: {latency: 8}  # assumed
cube: {latency: 128}  # assumed
scalar: {arithmetic_cycles: 1, ub_access_cycles: 1, gm_access_cycles: 1}  # assumed

paths:  # assumed
  gm_to_l1: {latency: 64}
  gm_to_l0a: {latency: 64}
  gm_to_l0b: {latency: 64}
  gm_to_ub: {latency: 64}
  l1_to_l0a: {latency: 64}
  l1_to_l0b: {latency: 64}
  l1_to_bt: {latency: 64}
  l1_to_fb: {latency: 64}
  l1_to_ub: {latency: 64}
  l1_to_gm: {latency: 64}
  l0c_to_gm: {latency: 64}
  l0c_to_l1: {latency: 64}
  l0c_to_ub: {latency: 64}
  ub_to_gm: {latency: 64}
  ub_to_l1: {latency: 64}
  ub_to_ub: {latency: 8}  # the vector unit makes this copy
