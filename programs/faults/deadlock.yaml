# Fault: a double-buffered loop begins by waiting for a flag that nothing has set.
kernel: deadlock.py:move
