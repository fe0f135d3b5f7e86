import psutil
import pytest
import torch

from shardline_kernels import Format, Groups, Matrix, cpu
from tests.kernels.tensors import batch_of, int32
from tests.rig.matrices import pack


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("x", torch.zeros(3, 8, dtype=torch.bfloat16)),
        ("x", torch.zeros(3, 9)),
        ("x", torch.zeros(8)),
        ("x", torch.zeros(8, 3).T),
        ("x", torch.zeros(3, 8, device="meta")),
        ("weight", Matrix(Format(torch.float32), torch.zeros(5, 8), 5, 8)),
        ("bias", torch.zeros(4)),
        ("bias", torch.zeros(10)[::2]),
        ("out", torch.zeros(2, 5)),
    ],
)
def test_a_wrong_operand_is_refused_by_name(name, wrong):
    weight = pack(cpu, torch.zeros(5, 8))
    right = {"x": torch.zeros(3, 8), "weight": weight, "bias": None, "out": torch.zeros(3, 5)}
    with pytest.raises(ValueError, match=f"^{name} must be"):
        cpu.linear(**right | {name: wrong})


def test_attention_refuses_operands_that_do_not_fit_its_cache():
    cache, x = cpu.new_cache(1, 16, 2, 4), torch.zeros(1, 8)
    batch = batch_of([3], [0], int32([[0]]))
    with pytest.raises(ValueError, match="cannot share"):
        cpu.paged_attention(torch.zeros(1, 12), cache, batch, 1, torch.zeros(1, 12))
    with pytest.raises(IndexError, match="rope table"):
        cpu.rotate_and_cache(x, x, x, torch.zeros(3, 4), batch, cache)


def test_what_the_backend_lacks_is_refused():
    with pytest.raises(ValueError, match="16 tokens"):
        cpu.new_cache(1, 32, 1, 4)
    with pytest.raises(ValueError, match="float64"):
        pack(cpu, torch.zeros(2, 2, dtype=torch.float64))
    with pytest.raises(ValueError, match="portable"):
        cpu.use_instruction_set("mmx")
    with pytest.raises(ValueError, match="thread count"):
        cpu.set_threads(0)


def test_operands_that_do_not_fit_each_other_are_refused():
    x, fp8 = torch.zeros(2, 8), torch.zeros(2, 8, dtype=torch.float8_e4m3fn)
    plain, scaled = pack(cpu, torch.zeros(2, 3, 8)), pack(cpu, fp8, torch.ones(2, 2), 4)
    groups, batch = Groups(int32([0, 1]), int32([0, 2])), batch_of([0, 1], [0, 0], int32([[0]]))
    cache = cpu.new_cache(1, 16, 1, 8)
    for message, op in {
        "block must be": lambda: pack(cpu, fp8),
        "it is 4 for torch.float32": lambda: pack(cpu, x, None, 4),
        "outputs 2 to 4 of weight 0": lambda: cpu.fill(plain, 0, 2, x, None),
        "outputs -1 to 1": lambda: cpu.fill(plain, 0, -1, x, None),
        "of weight 2": lambda: cpu.fill(plain, 2, 0, x, None),
        "rows must be": lambda: cpu.fill(plain, 0, 0, x.half(), None),
        "scales must be given": lambda: cpu.fill(scaled, 0, 0, fp8, None),
        "scales must be torch": lambda: cpu.fill(scaled, 0, 0, fp8, x),
        "one weight": lambda: cpu.linear(x, plain, None, torch.zeros(2, 3)),
        "cannot be FP8": lambda: cpu.embed(int32([0, 0]), scaled, 0, x),
        "3 of 2 experts": lambda: cpu.topk_softmax(x[:, :2], True, x[:, :3].int(), x[:, :3]),
        "bounds must be": lambda: cpu.grouped_linear(x, plain, groups, torch.zeros(2, 3)),
        "3 slots": lambda: cpu.grouped_linear(x, plain, groups, torch.zeros(3, 3)),
        "heads of size 3": lambda: cpu.norm_heads(x, torch.ones(3), 1e-5),
        "^cap must be": lambda: cpu.soft_cap(x, 0),
        "window must be": lambda: cpu.paged_attention(x, cache, batch, 1, x, window=0),
        "softcap must be": lambda: cpu.paged_attention(x, cache, batch, 1, x, softcap=0),
    }.items():
        with pytest.raises((ValueError, IndexError), match=message):
            op()


def resident():
    return psutil.Process().memory_info().rss


def test_a_cache_costs_no_memory_until_it_is_written():
    before = resident()
    cache = cpu.new_cache(20000, 16, 3, 64)
    assert resident() - before < cache.nbytes / 100


def test_a_matrix_costs_memory_only_as_it_is_filled():
    rows = torch.ones(2048, 2048, dtype=torch.bfloat16)
    before = resident()
    matrix = cpu.new_matrix(32, *rows.shape, Format(rows.dtype), rows.device)
    cpu.fill(matrix, 5, 0, rows, None)
    assert resident() - before < 2 * rows.nbytes


def test_small_weights_cost_their_size_and_give_it_back():
    weight = torch.zeros(576, 576, dtype=torch.bfloat16)
    before = resident()
    packed = [pack(cpu, weight) for _ in range(200)]
    assert resident() - before < 1.1 * 200 * weight.nbytes
    del packed
    assert resident() - before < 0.6 * 200 * weight.nbytes
