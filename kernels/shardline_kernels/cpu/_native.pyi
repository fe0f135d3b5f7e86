from collections.abc import Callable
from typing import TypeAlias

# The fields of the struct of the same name in csrc/ops.h. An Array is just its address.
_Array: TypeAlias = int
_Count: TypeAlias = tuple[int]
_Rows: TypeAlias = tuple[int, int, int, int]
_Table: TypeAlias = tuple[int, int, int, int]
_Chunks: TypeAlias = tuple[int, int, int, int]
_Inputs: TypeAlias = tuple[int, int, int, int]
_Strided: TypeAlias = tuple[int, int, int]
_Matrix: TypeAlias = tuple[int, ...]  # or an IntegerMatrix
_Groups: TypeAlias = tuple[int, int, int, int]
_Cache: TypeAlias = tuple[int, ...]
_Batch: TypeAlias = tuple[int, int, int, int, int, int]
_HeadParts: TypeAlias = tuple[int, int, int]
_Scoring: TypeAlias = tuple[int, bool, int]
_States: TypeAlias = tuple[int, ...]
_Routing: TypeAlias = tuple[int, int, int, bool]
_Draws: TypeAlias = tuple[int, int, int, int, int, int]

def instruction_sets() -> list[str]:
    """Those that this processor can run, best first."""

def instruction_set() -> str: ...
def use_instruction_set(name: str) -> None:
    """Call it before making any matrix: each instruction set has its own layout."""

def panel_width() -> int: ...
def multiplies_pairs() -> bool:
    """Whether the instruction set has bfloat16 dot products."""

def set_threads(n: int) -> None:
    """How many threads share each op, the caller included."""

def ticks() -> int:
    """Grows with each work item done and each slice of waiting for a peer rank."""

def fill(
    matrix: _Matrix,
    index: int,
    first_output: int,
    outputs: int,
    rows: _Strided,
    scales: _Strided,
    /,
) -> None: ...
def fill_integers(matrix: _Matrix, index: int, first_output: int, codes: _Table, /) -> None: ...
def quantize(rows: _Rows, bits: int, codes: _Array, scales: _Array, /) -> None: ...
def expand_chunks(
    chunks: _Chunks, tokens: _Table, lengths: _Array, inputs: _Inputs, count: _Count, /
) -> None: ...
def commit(
    ids: _Array,
    rows: _Array,
    later: _Array,
    count: _Count,
    vocabulary: int,
    tokens: _Table,
    lengths: _Array,
    /,
) -> None: ...
def linear(x: _Rows, weight: _Matrix, bias: _Array, out: _Rows, /) -> None: ...
def topk_softmax(
    logits: _Rows, normalize: bool, choices: _Array, topk_weights: _Rows, /
) -> None: ...
def topk_sigmoid(
    logits: _Rows, routing: _Routing, scale: float, choices: _Array, topk_weights: _Rows, /
) -> None: ...
def group(choices: _Array, repeats: int, groups: _Groups, /) -> None: ...
def grouped_linear(
    x: _Rows, weights: _Matrix, groups: _Groups, out: _Rows, accumulate: bool, /
) -> None: ...
def combine(x: _Rows, topk_weights: _Rows, out: _Rows, /) -> None: ...
def embed(ids: _Array, table: _Matrix, first_id: int, out: _Rows, scale: float, /) -> None: ...
def add(residual: _Rows, update: _Rows, /) -> None: ...
def soft_cap(x: _Rows, cap: float, /) -> None: ...
def norm_heads(x: _Rows, weight: _Array, head_size: int, eps: float, /) -> None: ...
def rms_norm(residual: _Rows, update: _Rows, weight: _Array, eps: float, out: _Rows, /) -> None: ...
def layer_norm(
    residual: _Rows, update: _Rows, weight: _Array, bias: _Array, eps: float, out: _Rows, /
) -> None: ...
def activate(kind: int, x: _Rows, up: _Rows, out: _Rows, /) -> None: ...
def clamped_swiglu(gate: _Rows, up: _Rows, alpha: float, limit: float, out: _Rows, /) -> None: ...
def rotate(
    x: _Rows,
    heads: _HeadParts,
    rope: _Table,
    batch: _Batch,
    offsets: _Array,
    interleaved: bool,
    out: _Rows,
    /,
) -> None: ...
def rotate_and_cache(
    q: _Rows, k: _Rows, v: _Rows, rope: _Table, batch: _Batch, cache: _Cache, /
) -> None: ...
def paged_attention(
    q: _Rows,
    cache: _Cache,
    batch: _Batch,
    scale: float,
    out: _Rows,
    scoring: _Scoring,
    softcap: float,
    /,
) -> None: ...
def cache_latents(x: _Rows, batch: _Batch, cache: _Cache, /) -> None: ...
def latent_attention(
    q: _Rows, cache: _Cache, batch: _Batch, scale: float, out: _Rows, /
) -> None: ...
def causal_conv(x: _Rows, weight: _Table, states: _States, out: _Rows, /) -> None: ...
def gated_delta_rule(
    qkv: _Rows,
    forget: _Rows,
    write: _Rows,
    rate: _Array,
    bias: _Array,
    states: _States,
    out: _Rows,
    /,
) -> None: ...
def sample(logits: _Rows, first_id: int, draws: _Draws, scores: _Array, ids: _Array, /) -> None: ...

class Recording:
    def __init__(self, step: Callable[[], object], tokens: int, /) -> None: ...
    def replay(self, tokens: int, /) -> None: ...

class Group:
    def __init__(self, fd: int, rank: int, size: int, timeout: float, /) -> None: ...
    @staticmethod
    def bytes_needed(size: int, /) -> int: ...
    def all_reduce(self, x: _Array, count: _Count, /) -> None: ...
    def all_gather(self, x: _Rows, out: _Rows, /) -> None: ...
    def waited(self) -> int: ...
    def blocked(self) -> bool: ...
    def abort(self) -> None: ...
