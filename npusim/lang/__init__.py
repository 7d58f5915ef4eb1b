"""The front ends, which all build a Program: the kernel language, instruction streams and `.pto` files."""
