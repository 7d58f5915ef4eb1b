"""The kernel language, and the Builder through which every front end emits."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npusim.lang import reductions as reductions
    from npusim.lang import shuffles as shuffles
else:

    def __getattr__(name):
        """Many kernels neither reduce nor shuffle, so those instructions are imported on first use."""
        if name not in ("reductions", "shuffles"):
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return import_module(f"{__name__}.{name}")
