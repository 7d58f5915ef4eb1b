# A sum across cores in a tree: at each level, half of the cores hand their result to a neighbour.
hardware: ascend910b2
kernel: reduce
params: {op: sum, method: tree, shape: [1000000]}
