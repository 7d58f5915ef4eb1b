# Fault: one core reaches the barrier between cores twice, and the other once.
streams:
  vector0:
    - {op: sync_all}
    - {op: sync_all}
  vector1:
    - {op: sync_all}
