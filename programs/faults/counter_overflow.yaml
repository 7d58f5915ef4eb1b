# Fault: a cube core signals 20 times without an answer, and a cross-core flag counts only to 15.
kernel: counter_overflow.py:ready
