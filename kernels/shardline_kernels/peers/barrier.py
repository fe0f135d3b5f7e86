"""The protocol: a barrier between each program and its namesakes on the other ranks.

Program p deals only with the other ranks' programs p, and only through its own counter and slots.
So launches may differ in size, and each program counts its own barriers, on the device, where a
replayed graph finds the count too.

What a program writes before barrier m goes in half m % 2, and is read between barriers m and
m + 1. It is overwritten only after barrier m + 1, which every reader must first have reached.
"""

import triton
import triton.language as tl

from shardline_kernels.peers import layout

# The status word, in host memory. It is 0 while all is well.
RELEASED = tl.constexpr(1)
TIMED_OUT = tl.constexpr(2)

# The state, in a rank's private memory: whether it has given up, then each program's barriers,
# then the nanoseconds that program 0, which is in every launch, has spent waiting.
WAITED = tl.constexpr(1 + layout.MOST_PROGRAMS)
STATE_WORDS = WAITED.value + 1

_MOST_RANKS = tl.constexpr(layout.MOST_RANKS)
_COUNTER_BYTES = tl.constexpr(layout.COUNTER_BYTES)
_HEADER_BYTES = tl.constexpr(layout.HEADER_BYTES)
_POLLS_PER_LOOK = tl.constexpr(256)  # A look at the status crosses PCIe, so most waits take none.


@triton.jit
def _read(word: tl.tensor, SEM: tl.constexpr) -> tl.tensor:
    """Triton turns this into one thread's load and a broadcast, so all warps branch alike."""
    return tl.atomic_add(word, 0, sem=SEM, scope="sys")


@triton.jit
def has_given_up(state: tl.tensor) -> tl.tensor:
    return _read(state, "relaxed") != 0


@triton.jit
def next_barrier(state: tl.tensor) -> tl.tensor:
    return tl.load(state + 1 + tl.program_id(0)) + 1


@triton.jit
def half(
    window: tl.tensor, barrier: tl.tensor, HALF_BYTES: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Rank 0's slots for this barrier. Each later rank's are one region further on."""
    address = window + _HEADER_BYTES + barrier % 2 * HALF_BYTES
    return tl.multiple_of(address.to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def synchronize(
    window: tl.tensor,
    state: tl.tensor,
    status: tl.tensor,
    rank: tl.tensor,
    patience: tl.tensor,
    barrier: tl.tensor,
    RANKS: tl.constexpr,
    REGION_BYTES: tl.constexpr,
) -> tl.tensor:
    """True once every rank's earlier writes can be read. False if this rank has given up.

    An arrival adds one to every rank's counter. An early arrival at the next barrier may stand in
    for a late one at this, and rightly: its sender has seen everyone arrive here.
    """
    program = tl.program_id(0)
    counter = (window + program * _COUNTER_BYTES).to(tl.pointer_type(tl.int64))
    peers = tl.arange(0, _MOST_RANKS)
    tl.debug_barrier()  # One warp releases, and that must cover what the others wrote and read.
    tl.atomic_add(
        counter + peers * (REGION_BYTES // 8), 1, mask=peers < RANKS, sem="release", scope="sys"
    )

    arrived = tl.extra.cuda.globaltimer()
    counter += rank * (REGION_BYTES // 8)
    polls = tl.zeros((), tl.int64)
    met = _read(counter, "acquire") >= barrier * RANKS
    stopped = tl.zeros((), tl.int1)
    while (met | stopped) == 0:
        polls += 1
        if polls % _POLLS_PER_LOOK == 0:
            stopped = _read(status, "relaxed") != 0
        if polls >= patience:
            tl.store(status, TIMED_OUT)
            stopped = polls >= patience
        met = _read(counter, "acquire") >= barrier * RANKS
    tl.debug_barrier()  # One thread acquired, and the others must not read before it has.

    if (program == 0) & (polls > 0):  # An atomic, since nothing has to wait for its result.
        tl.atomic_add(state + WAITED, tl.extra.cuda.globaltimer() - arrived, sem="relaxed")
    if met:
        tl.store(state + 1 + program, barrier)
    else:
        tl.store(state, 1)
    return met
