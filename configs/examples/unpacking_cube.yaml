# A what-if: an Ascend 950PR whose Cube mixes 8, 6 and 4-bit floats in the way of NVIDIA's Blackwell.
# GM holds the operands packed. A load unpacks each 16 elements into 16 bytes, so on the chip every element takes a
# byte, and one Cube step has K = 32 whatever the type. No such chip exists.
base: ascend950pr
name: unpacking_cube
description: Mixed 8, 6 and 4-bit operands, packed in GM and a byte each on the chip
measured: false

cube:
  k_per_cycle:
    {fp6_e3m2: 32, fp6_e2m3: 32, fp4_e2m1: 32, mxfp6_e3m2: 32, mxfp6_e2m3: 32, mxfp4_e2m1: 32}
  unpacked_types: [fp6_e3m2, fp6_e2m3, fp4_e2m1]
  unpack_alignment: 32      # bytes, for the base address
  unpack_row_multiple: 128  # elements, for the leading dimension
