"""The ways in: each front end turns one kind of source into calls of the kernel language."""
