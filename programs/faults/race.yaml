# Fault: a load overwrites a tile that is still being stored. The values come out right, but only by luck.
kernel: race.py:move
