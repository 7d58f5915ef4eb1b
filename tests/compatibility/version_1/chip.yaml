# A hardware file of format version 1: textbook at twice the clock, with half its UB.
format_version: 1
base: textbook
name: sample
clock_mhz: 2000
buffers:
  ub: 128KB
