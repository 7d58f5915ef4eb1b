# Fault: two cores store neighbouring words through their scalar caches, which are not coherent.
tensors:
  counts: {space: gm, shape: [2], dtype: int32}
streams:
  vector0:
    - {op: store, dst: "counts[0]", value: 5}
  vector1:
    - {op: store, dst: "counts[1]", value: 7}
