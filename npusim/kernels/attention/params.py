"""The parameters of flash_attention."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

import npusim as npu
from npusim.files.schema import Count
from npusim.kernels.floats import FloatType


class AttentionParams(npu.Params):
    batch: Count = Field(1, description="Sequences")
    heads: Count = Field(1, description="Heads of q")
    kv_heads: Count | None = Field(None, description="Heads of k and v; by default as many as q has")
    seq: Count = Field(description="Queries")
    seq_kv: Count | None = Field(None, description="Keys; by default as many as queries")
    dim: Count = Field(description="Elements in a head's query, key and value")
    causal: bool = Field(False, description="A query sees no later key. The last query lines up with the last key")
    dtype: FloatType = "fp16"
    scale: float | None = Field(None, gt=0, allow_inf_nan=False, description="Of the scores; by default 1 / sqrt(dim)")
    block_q: Annotated[Count, Field(multiple_of=16)] | None = Field(None, description="Queries in a task")
    block_kv: Annotated[Count, Field(multiple_of=16)] | None = Field(None, description="Keys in a step")
    kv_splits: Count | None = Field(None, description="Tasks that share the keys of one block of queries")
    lag: Annotated[Count, Field(le=14)] | None = Field(None, description="Steps by which the scores run ahead")
    handover: Literal["gm", "ub"] | None = Field(None, description="Through a workspace, or the direct paths")

    @model_validator(mode="after")
    def _heads_form_groups(self) -> "AttentionParams":
        if self.heads % (self.kv_heads or 1):
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        return self
