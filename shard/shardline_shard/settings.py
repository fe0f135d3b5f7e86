"""A shard's settings. Each field is also a flag, an environment variable and a row of the docs."""

from typing import Literal

from pydantic import BaseModel, Field

from shardline_protos.access import MeshProtected, ShardSecret, TrustRemoteCode

Quantization = Literal[
    "int8", "int4", "fp8", "awq", "gptq", "gguf", "compressed-tensors", "fbgemm_fp8", "modelopt"
]


class ComputeSettings(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """What `serve` gives to all of its shards alike."""

    tp: int = Field(
        1,
        ge=1,
        description="The tensor-parallel size: how many ranks a group has in each of its stages.",
        json_schema_extra={"flags": ["--tensor-parallel-size"]},
    )
    pipeline_parallel_size: int = Field(
        1,
        ge=1,
        le=256,
        description="How many stages a group's layers are divided into. It has --tp times so many "
        "ranks.",
        json_schema_extra={"flags": ["-pp"]},
    )
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="What to compute on.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto",
        description="The type of weights and, on a GPU, of activations. `auto` keeps the "
        "checkpoint's, except that a GPU narrows float32 to bfloat16.",
    )
    quantization: Quantization | None = Field(
        None,
        description="`int8`, `int4` or `fp8` quantizes a 16-bit checkpoint as it loads. One that "
        "is already quantized needs no flag, but as in vLLM, the flag may name its method.",
    )
    activation_dtype: Literal["auto", "float32", "bfloat16", "int8"] = Field(
        "auto",
        description="What a CPU's matmuls round their activations to. `auto` is int8 for integer "
        "weights, and float32 for the rest.",
    )
    model_impl: Literal["auto", "native", "transformers"] = Field(
        "auto",
        description="Whose code runs the model. `auto` is Shardline's where it has the family, and "
        "else that of transformers.",
    )
    trust_remote_code: TrustRemoteCode = False
    load_format: Literal["auto", "dummy"] = Field(
        "auto", description="`dummy` makes up random weights, for measuring speed."
    )
    kv_cache_tokens: int | None = Field(
        None,
        ge=16,
        description="The size of a group's KV cache. Default on a GPU: all that fits. On CPU: "
        "65,536 or one whole context, whichever is more, within half of the free memory. A size "
        "that does not fit is refused at start. With a sliding window, a sequence can be longer "
        "than this.",
    )
    swap_space: float | None = Field(
        None,
        ge=0,
        le=1 << 20,
        description="GiB of host memory for copies of a group's cache pages. They bring back "
        "evicted prefixes and preempted sequences, and on a GPU the cache of a shard that died. "
        "Default: 8 for each GPU, or 4 on CPU, within a quarter of the free memory.",
    )
    kv_cache_dtype: Literal["auto", "float32", "float16", "fp8"] = Field(
        "auto",
        description="`auto` is the activations' type on a GPU, and `fp8` halves that. On CPU it is "
        "float16 if matmuls round their activations, and else float32.",
    )
    max_num_seqs: int | None = Field(
        None,
        ge=1,
        le=4096,
        description="The most sequences that a group runs at once. Default: 256 on a GPU, "
        "128 on CPU.",
    )
    max_num_batched_tokens: int | None = Field(
        None,
        ge=1,
        le=65_536,
        description="The token budget of one step; longer prompts go in chunks (chunked prefill). "
        "Default: 8,192 on a GPU, 256 on CPU.",
    )
    gpu_memory_utilization: float = Field(
        0.9, gt=0, le=1, description="The share of a GPU's memory to use. No effect on CPU."
    )
    enforce_eager: bool = Field(
        False, description="Run every op from Python: no CUDA graphs, and no recorded CPU steps."
    )
    disable_custom_all_reduce: bool = Field(
        False, description="Use NCCL or gloo even where ranks could share memory."
    )
    threads: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="Compute threads for each rank. Default: the usable CPUs, divided among the "
        "shards that share them.",
    )
    kernels: Literal[
        "auto", "avx512_bf16", "avx512_vnni", "avx512", "avx_vnni", "avx2", "portable", "triton"
    ] = Field(
        "auto",
        description="Which kernels to run. On CPU, `triton` runs the GPU's in an interpreter, "
        "very slowly, for debugging.",
    )

    @property
    def ranks(self) -> int:
        """Of a whole group."""
        return self.tp * self.pipeline_parallel_size


class ShardSettings(ComputeSettings, frozen=True, hide_input_in_errors=True):
    router: str = Field("tcp://127.0.0.1:5560", description="The router's --shard-endpoint.")
    shard_secret: ShardSecret = None
    mesh_protected: MeshProtected = False
    group: str = Field(
        "default", pattern=r"^[\w.-]+$", description="The name that a group's ranks share."
    )
    rank: int = Field(0, ge=0, description="This shard's rank, from 0.")
    gpu: int | None = Field(
        None,
        ge=0,
        description="Which of the visible GPUs to use, counting round. Default: the rank.",
    )
    local_shards: int = Field(
        1,
        ge=1,
        description="How many shards this host runs. They divide its memory, and where they "
        "outnumber its GPUs, those on one GPU divide its --gpu-memory-utilization.",
    )
    advertise_host: str | None = Field(
        None, description="Where peers reach this shard. Default: its address towards the router."
    )
    host: str = Field("127.0.0.1", description="The address to serve health on.")
    health_port: int | None = Field(
        None, ge=0, le=65535, description="Serve grpc.health.v1 on this port. 0 picks a free one."
    )
