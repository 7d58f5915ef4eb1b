"""The matmul family, in layers (kernel, block, tile) and parts (block order, policy, epilogue) that combine.

`assemble` makes a kernel in which any of the parts is your own. See docs/matmul.md.
"""

from npusim.kernels.activations import Activation as Epilogue
from npusim.kernels.matmul.block import Block
from npusim.kernels.matmul.kernel import assemble

__all__ = ["Block", "Epilogue", "assemble"]
