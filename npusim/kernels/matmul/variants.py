"""The batched, grouped and quantized kernels: the plain one, with further parameters."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

import npusim as npu
from npusim.kernels.matmul.kernel import kernel_of
from npusim.kernels.matmul.params import USUAL_SPAN, CommonParams, MatmulParams
from npusim.kernels.tiles import Count


class BatchedParams(MatmulParams):
    """c[i] = a[i] @ b[i], with the tiles of all the products shared among the cores."""

    problems: ClassVar = "batch"
    batch: Annotated[Count, Field(le=2**20)] = Field(description="The number of products")

    @property
    def rows(self) -> tuple[int, ...]:
        return (self.m,) * self.batch


class GroupedParams(CommonParams):
    """Each group of a's rows times its own matrix of b, as in a mixture of experts."""

    problems: ClassVar = "groups"
    group_sizes: tuple[NonNegativeInt, ...] = Field(description="Rows of A in each group; zero allowed")
    scaling: Literal["none", "per_tensor", "per_token"] = Field(
        "none", description="Which elements share scale_a, and within a group's matrix, scale_b"
    )
    zero_points: ClassVar = "none"

    @property
    def rows(self) -> tuple[int, ...]:
        return self.group_sizes

    @model_validator(mode="after")
    def _scales_go_with_plain_operands(self) -> Self:
        if self.scaling != "none" and (self.sparse or self.dtype.startswith("mx")):
            raise ValueError("sparse and MX operands take no further scales")
        return self

    @model_validator(mode="after")
    def _groups_cover_a(self) -> Self:
        total = sum(self.group_sizes)
        if total == 0:
            raise ValueError("group_sizes has no rows, so there is nothing to multiply")
        if self.m not in (None, total):
            raise ValueError(f"group_sizes add up to {total} rows, but m is {self.m}")
        return self


class QuantParams(MatmulParams):
    """A matmul of quantized operands, scaled afterwards on the vector unit."""

    # Sparse and MX operands take no further scales, so these are constants here, and no parameters.
    sparse: ClassVar = False  # type: ignore[misc]
    prequantized: ClassVar = "none"  # type: ignore[misc]
    scale_rule: ClassVar = "floor"  # type: ignore[misc]
    l1_k_scale: ClassVar = None  # type: ignore[misc]

    dtype: npu.TypeName = Field("int8", description="The type of A")
    scaling: Literal["per_tensor", "per_token", "per_group", "per_block"] = Field(
        "per_token", description="Which elements share a scale"
    )
    group_size: Count = Field(USUAL_SPAN, description="Elements along K that share a scale, per group and per block")
    block_size: tuple[Count, Count] = Field(
        (USUAL_SPAN, USUAL_SPAN), description="Rows of A and columns of B in a block"
    )
    zero_points: Literal["none", "a", "b", "both"] = Field("none", description="Which of zero_a and zero_b exist")


VARIANTS: dict[str, type[CommonParams]] = {
    "batched_matmul": BatchedParams,
    "grouped_matmul": GroupedParams,
    "quant_matmul": QuantParams,
}
batched_matmul, grouped_matmul, quant_matmul = (kernel_of(name, model) for name, model in VARIANTS.items())
