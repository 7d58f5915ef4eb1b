"""Hand-written instruction streams, and the dump that writes a launch as one."""
