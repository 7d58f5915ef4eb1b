# Fault: a ninth flag between two pipes that have eight.
sync: manual
streams:
  vector0:
    - {op: set_flag, from: mte2, to: v, id: 8}
    - {op: wait_flag, from: mte2, to: v, id: 8}
