# Fault: a set with no wait outlives the kernel.
sync: manual
streams:
  vector0:
    - {op: set_flag, from: v, to: mte2, id: 1}
