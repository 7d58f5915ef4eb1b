"""A model of Triton-Ascend's compiler: from a program's nodes to the instructions of its cores."""
