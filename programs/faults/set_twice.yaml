# Fault: a flag is set again before its wait is sure to have run. It is one bit, so a set can be lost.
sync: manual
streams:
  vector0:
    - {op: set_flag, from: mte2, to: v, id: 0}
    - {op: wait_flag, from: mte2, to: v, id: 0}
    - {op: set_flag, from: mte2, to: v, id: 0}
    - {op: wait_flag, from: mte2, to: v, id: 0}
