"""What the kernels become on sm_80 and sm_90."""

import re
from unittest import mock

import pytest
import torch

from tests.rig.families import FAMILIES
from tests.rig.interpreter import interpret_without_a_gpu

pytestmark = pytest.mark.triton

SAMPLE = (8, 4096, torch.bfloat16, 90)
OTHERS = [
    (8, 4096, torch.bfloat16, 80),
    (2, 4096, torch.bfloat16, 90),
    (3, 576, torch.float32, 80),
    (4, 5120, torch.float16, 90),
    (7, 8192, torch.float32, 90),
    (8, 16384, torch.bfloat16, 90),
]


def compile_all(ranks, width, dtype, capability):
    from shardline_kernels.peers import Layout, precompile
    from tests.rig.compiling import captured_launches, compile_launch

    with captured_launches() as launches:
        precompile(Layout(ranks, width, dtype), torch.device("meta"))
    return [compile_launch(launch, capability) for launch in launches]


@pytest.mark.parametrize(
    "case", [SAMPLE, *(pytest.param(case, marks=pytest.mark.full) for case in OTHERS)], ids=str
)
def test_kernels_fit_in_registers_load_peers_in_vectors_and_order_at_system_scope(case):
    interpret_without_a_gpu()
    from tests.peers.test_compiling import compile_all  # by a name that the child can import
    from tests.rig.compiling import without_interpreter

    for kernel in without_interpreter(compile_all, *case):
        assert kernel.spill_bytes == 0, kernel
        assert re.search(r"ld\.global\.cg\.v4\.b32", kernel.ptx), kernel
        # Polls must be loads: an atomic on the host's status word could undo a release.
        assert set(re.findall(r"\b(?:atom|red)\.\S+", kernel.ptx)) == {
            "atom.global.sys.release.add.u64",  # an arrival
            "atom.global.gpu.relaxed.add.u64",  # the time spent waiting
        }
        assert "ld.global.sys.acquire.b64" in kernel.ptx


@pytest.mark.parametrize(("ranks", "width"), [(2, 4096), (8, 4096), (3, 577)])
def test_no_call_needs_a_kernel_that_was_not_compiled_beforehand(ranks, width):
    interpret_without_a_gpu()
    from shardline_kernels.peers import Layout, PeerGroup, precompile
    from tests.rig.compiling import captured_launches, variant

    layout, device = Layout(ranks, width, torch.bfloat16), torch.device("cpu")
    with captured_launches() as beforehand:
        precompile(layout, device)
    with captured_launches() as later:
        for rank in range(ranks):
            group = PeerGroup(layout, 0x7F00_0000_0000, rank, device, 128, patience=10**rank)
            for rows in (1, 2, 16, 37, 512, 8192):
                x = torch.empty(rows, width, dtype=layout.dtype)
                group.all_reduce(x)
                for weight in (x[0], x[0].float()):
                    group.reduce_and_norm(x, x, weight, 1e-5, x)
                for columns in (1, 2, 1000):
                    out = torch.empty(rows + 1, ranks * columns)[1:]
                    group.all_gather(torch.empty(rows, columns), out)
    assert set(map(variant, later)) == set(map(variant, beforehand))


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_no_family_needs_a_kernel_that_was_not_compiled_beforehand(tmp_path, family):
    """On CPU, whose buffers are sliced as a GPU's are. The launches are only looked at."""
    interpret_without_a_gpu()
    from shardline_kernels.peers import Layout, PeerGroup, precompile
    from shardline_shard.collectives.interface import Alone
    from tests.rig.compiling import captured_launches, variant
    from tests.rig.local import LocalEngine

    with mock.patch("shardline_shard.devices.cpu.CpuDevice.prepare") as prepare:
        engine = LocalEngine(FAMILIES[family](tmp_path), tp=2, enforce_eager=True)
    dtype, width, _ = prepare.call_args.args  # all that a GPU knows when it compiles
    layout, device = Layout(2, width, dtype), torch.device("cpu")
    group = PeerGroup(layout, 0x7F00_0000_0000, 0, device, 128, patience=1)

    class Launching(Alone):
        def all_reduce(self, x):
            group.all_reduce(x)

        def reduce_and_norm(self, kernels, *operands):
            group.reduce_and_norm(*operands)
            super().reduce_and_norm(kernels, *operands)

        def all_gather(self, x, out):
            group.all_gather(x, out)
            out.copy_(x.repeat(1, 2))

    engine.runner.join(Launching())
    with captured_launches() as beforehand:
        precompile(layout, device)
    with captured_launches() as later:
        engine.generate([5, 6, 7], max_tokens=2, temperature=0)
        engine.generate([5, 6, 7], max_tokens=2, top_p=0.5, prompt_logprobs=1)
    assert {launch.name for launch in later} == {"all_reduce", "all_gather"}
    assert set(map(variant, later)) <= set(map(variant, beforehand))
