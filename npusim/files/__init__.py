"""Reading and writing files: YAML that knows its lines, checked schemas, `.npy` arrays and safe writing."""
