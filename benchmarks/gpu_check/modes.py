"""All that differs between a run on a GPU and the ways of trying the check without one."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True, kw_only=True)
class Mode:
    caveat: str  # what the table's heading says of its figures
    deadline: float  # seconds, for the whole run
    device: str
    computes: bool  # whether a result says anything of the kernels
    is_timed: bool  # whether a time says anything of a GPU
    has_graphs: bool
    workers: int  # the most processes that a stage spreads its cases over
    launcher: str = "shardline"  # the module that servers start from
    environment: dict[str, str] = field(default_factory=dict)
    settings: dict[str, object] = field(default_factory=dict)  # of every shard

    # Arguments for pytest.
    kernel_tests: tuple[str, ...]
    collective_tests: tuple[str, ...]

    # The checks of accuracy.
    shape: dict[str, int]  # of the checkpoint that `serving` and `ranks` serve
    prompts: tuple[int, ...]  # the lengths that it is sent
    family_prompts: tuple[int, ...]
    output: int
    long_output: int  # enough to be killed in the middle of
    drafted_output: int  # enough for a server to learn what steps cost, and then to draft
    kept_prompt: int  # whose pages are to come back from the host; just over some whole pages
    families: str = ""  # a pattern for their names
    graphs: tuple[str, ...] = ("on", "off")
    all_reduces: tuple[str, ...]

    # The timings.
    model: dict[str, int]
    ceiling_side: int  # of the matrices whose matmul finds the ceiling
    streams: int
    context: int
    timed_output: int
    long_context: int
    chunk: int  # what an agent adds to its cached prefix
    arrivals: int
    formats: tuple[str, ...] = ("bfloat16", "int4", "FP8")
    attention: tuple[tuple[int, int, int], ...]  # sequences, new tokens of each, context of each
    fp8_tokens: tuple[int, ...]
    depths: tuple[int, ...]  # drafts in a step
    repeats: int

    @property
    def interprets(self):
        return "TRITON_INTERPRET" in self.environment


def _llama(hidden, intermediate, layers, heads, kv_heads, head_size, **more):
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        **more,
    }


GPU = Mode(
    caveat="",
    deadline=480,
    device="cuda",
    computes=True,
    is_timed=True,
    has_graphs=True,
    workers=8,
    kernel_tests=("-m", "not full"),
    collective_tests=("-m", "gpu"),
    shape=_llama(256, 704, 2, 8, 2, 128),
    prompts=(1, 15, 16, 17, 130, 600, 1500, 2500),
    family_prompts=(1, 2, 7, 16, 17, 30, 70, 150),
    output=16,
    long_output=200,
    drafted_output=64,
    kept_prompt=1601,
    all_reduces=("custom", "nccl"),
    model=_llama(4096, 14_336, 32, 32, 8, 128, vocab_size=128_256),  # Llama-3.1-8B
    ceiling_side=8192,
    streams=64,
    context=1024,
    timed_output=256,
    long_context=32_000,
    chunk=128,
    arrivals=160,
    attention=(
        (1, 1, 1024),
        (1, 1, 32_000),
        (64, 1, 1024),
        (64, 1, 8192),
        (256, 1, 4096),
        (1, 16, 32_000),
        (1, 128, 32_000),
        (1, 8192, 8192),
    ),
    fp8_tokens=(1, 8, 16, 32, 64, 128, 256, 512, 2048, 8192),
    depths=(0, 1, 2, 3, 4, 5, 6, 8),
    repeats=10,
)

REHEARSAL = Mode(
    caveat="A rehearsal on CPU, in Triton's interpreter: its speeds mean nothing.",
    deadline=3600,
    device="cpu",
    computes=True,
    is_timed=False,
    has_graphs=False,
    workers=2,
    launcher="benchmarks.gpu_check.watched",  # which mends the interpreter
    environment={"TRITON_INTERPRET": "1"},
    settings={"kernels": "triton", "kv_cache_tokens": 4096},
    kernel_tests=("-m", "not full"),
    collective_tests=("-m", "not full and not gpu"),
    shape=_llama(32, 48, 1, 2, 2, 16),
    prompts=(3, 17),
    family_prompts=(1, 18),
    output=3,
    long_output=6,
    drafted_output=16,
    kept_prompt=17,
    all_reduces=("gloo",),
    model=_llama(32, 64, 1, 2, 1, 16, vocab_size=512),
    ceiling_side=64,
    streams=2,
    context=4,
    timed_output=4,
    long_context=17,
    chunk=2,
    arrivals=2,
    attention=((2, 1, 20), (1, 3, 20)),
    fp8_tokens=(16,),
    depths=(0, 2),
    repeats=1,
)

SAMPLE = replace(
    REHEARSAL,
    workers=1,
    kernel_tests=("-m", "not full", "-k", "test_combine_matches and bfloat16"),
    collective_tests=("-m", "not full and not gpu", "-k", "test_agreement"),
    prompts=(3,),
    family_prompts=(3,),
    output=2,
    families="mixtral fp8",
    graphs=("on",),
    formats=("FP8",),
)

STAND_IN = replace(
    GPU,
    caveat="Over a stand-in for the CUDA driver, which computes nothing: no number is checked.",
    deadline=3600,
    computes=False,
    is_timed=False,
    workers=2,
    launcher="standin.watched",  # which forgives the custom all-reduce's trial run its sum
    settings={"kv_cache_tokens": 8192, "max_num_seqs": 8, "max_num_batched_tokens": 256},
    kernel_tests=("-m", "not full", "-k", "captured or (test_combine_matches and bfloat16)"),
    collective_tests=SAMPLE.collective_tests,
    prompts=(1, 17, 300),
    family_prompts=(1, 70),
    output=4,
    families="aligned|blocks|awq|lora|fp8 cache",
    model=_llama(256, 704, 2, 8, 2, 128, vocab_size=512),
    ceiling_side=64,
    streams=4,
    context=64,
    timed_output=64,
    long_context=600,
    chunk=16,
    arrivals=8,
    attention=((4, 1, 600), (1, 16, 600), (1, 256, 256)),
    fp8_tokens=(1, 256),
    depths=(0, 1, 4),
    repeats=1,
)

MODES = {"gpu": GPU, "rehearse": REHEARSAL, "sample": SAMPLE, "stand-in": STAND_IN}
