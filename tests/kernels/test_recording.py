import subprocess
import sys

import pytest
import torch

from shardline_kernels import Chunks, Draws, Groups, Inputs, cpu
from tests.kernels.tensors import assert_same_bits, batch_of, int32
from tests.rig import ops
from tests.rig.matrices import pack


class Model:
    """Every op once, over buffers that stay put."""

    def __init__(self):
        torch.manual_seed(1)
        self.table, self.weight = pack(cpu, torch.randn(90, 32)), pack(cpu, torch.randn(64, 32))
        self.cache, self.rope = cpu.new_cache(6, 16, 1, 16), torch.randn(48, 16)
        self.gain, self.bias = torch.randn(2, 32)
        self.ids, self.scores = int32([5, 7]), torch.zeros(2)
        self.batch = batch_of([0, 0], [0, 1], int32([[0, 0, 0], [1, 0, 0]]))
        warm, zero = torch.full((2,), 9.0), torch.zeros(2)
        self.draws = Draws(
            warm, zero.int(), zero + 0.9, zero, torch.arange(2), self.batch.positions
        )
        self.x, self.y, self.qkv, self.logits = (torch.zeros(2, n) for n in (32, 32, 64, 90))

    def step(self):
        q, k, v = self.qkv.split([32, 16, 16], dim=1)
        cpu.embed(self.ids, self.table, 0, self.x)
        cpu.rms_norm(self.x, None, self.gain, 1e-5, self.y)
        cpu.linear(self.y, self.weight, None, self.qkv)
        cpu.rotate_and_cache(q, k, v, self.rope, self.batch, self.cache)
        cpu.paged_attention(q, self.cache, self.batch, 0.25, self.y)
        cpu.activate("silu", self.y, q, self.y)
        cpu.layer_norm(self.x, self.y, self.gain, self.bias, 1e-5, self.y)
        cpu.linear(self.y, self.table, None, self.logits)
        cpu.sample(self.logits, 0, self.draws, self.scores, self.ids)

    def advance(self):
        self.batch.positions.add_(1)
        page = self.batch.positions[0] // 16
        self.batch.page_table[:, page] = 2 * page + int32([0, 1])


@pytest.mark.usefixtures("instruction_set")
def test_a_replay_reads_fresh_contents_and_gives_the_bits_of_a_direct_run():
    direct, recorded = Model(), Model()
    replay = cpu.Recording(recorded.step)
    for _ in range(40):
        direct.step()
        replay()
        assert_same_bits(recorded.logits, direct.logits)
        assert torch.equal(recorded.ids, direct.ids)
        direct.advance()
        recorded.advance()


@pytest.mark.parametrize("tokens", [1, 3, 8])
def test_a_replay_of_fewer_tokens_computes_those_and_leaves_the_rest(tokens):
    weights = pack(cpu, torch.randn(3, 8, 8))
    x, choices = torch.randn(8, 8), torch.randint(3, (16,), dtype=torch.int32)

    def experts(count, out):
        groups = Groups(order[: 2 * count], bounds)
        cpu.group(choices[: 2 * count], groups)
        cpu.grouped_linear(x[:count], weights, groups, out[: 2 * count])

    order, bounds = int32([0] * 16), int32([0] * 4)
    direct, replayed = torch.zeros(2, 16, 8)
    experts(tokens, direct)
    cpu.Recording(lambda: experts(8, replayed), tokens=8)(tokens)
    assert_same_bits(replayed, direct)
    assert replayed[2 * tokens - 1].any()


@pytest.mark.parametrize("entries", [5, 8, 128])
@pytest.mark.parametrize(
    ("op", "sizes"), [("causal_conv", (2, 21, 4)), ("gated_delta_rule", (2, 2, 12, 40))]
)
def test_a_short_replay_reads_and_checks_fresh_draft_states(op, sizes, entries):
    recurrence = ops.Recurrence(ops.Backend(cpu), op, 8, *sizes)
    drafts = int32([-1] * entries)
    slots = {"states": (int32([0, 0]), int32([1, 0])), "draft_states": drafts}
    batch = ops.batch_of({0: range(3, 11)}, **slots)
    replay = cpu.Recording(lambda: recurrence.issue(batch), tokens=8)

    batch.starts[1], drafts[0], drafts[4] = 6, 7, 5
    replay(6)
    replayed = ops.bits(recurrence.states)
    assert torch.equal(replayed, recurrence.run(ops.batch_of({0: range(3, 9)}, **slots))[0])
    assert not torch.equal(replayed[5], ops.bits(recurrence.before[5]))

    for slot in -2, 10:
        drafts[4] = slot
        with pytest.raises(IndexError, match=f"draft slot {slot} is outside the states"):
            replay(6)


def test_a_replay_expands_chunks_from_a_shifted_table():
    table, lengths = torch.zeros(2, 16, dtype=torch.int32), int32([13, 0])
    chunks, out = Chunks(*int32([[0, 2], [0, 1], [-1, -1]])), int32([[-7] * 4] * 4)
    replay = cpu.Recording(
        lambda: cpu.expand_chunks(chunks, table[:, 1:], lengths, Inputs(*out)), tokens=4
    )
    table.copy_(torch.arange(32).view(2, 16))
    replay(3)
    assert out[0].tolist() == [14, 15, 17, -7]


@pytest.mark.parametrize(
    ("stray", "message"),
    [
        (lambda x: x.mul_(2), "cannot hold aten.mul_"),
        (lambda x: x.T.contiguous(), "cannot hold aten.clone"),
        (lambda x: torch.empty(4, 2), "cannot hold aten.empty"),
        (lambda x: x[0, 0].item(), "cannot hold aten._local_scalar_dense"),
        (lambda x: cpu.add(x[:3], x[:3]), "4 tokens cannot hold an operand of size 3"),
    ],
)
def test_an_op_that_a_recording_cannot_hold_is_an_error(stray, message):
    x = torch.ones(4, 2)
    with pytest.raises((RuntimeError, ValueError), match=message):
        cpu.Recording(lambda: stray(x), tokens=4)
    assert x.mul_(3).sum() == 24


def test_a_replay_cannot_be_longer_than_its_recording():
    with pytest.raises(IndexError, match="2 tokens cannot replay 3"):
        cpu.Recording(Model().step, tokens=2)(3)


def test_recording_does_not_import_torchs_compiler():
    script = (
        "import sys, torch; from shardline_kernels import cpu; x = torch.ones(2, 2);"
        "cpu.Recording(lambda: x[:1]); sys.exit('torch._dynamo' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_recording_runs_nothing():
    model = Model()
    cpu.Recording(model.step)
    assert not model.x.any()


def test_ops_run_directly_again_after_a_recording_fails():
    model = Model()
    with pytest.raises(RuntimeError, match="already"):
        cpu.Recording(lambda: cpu.Recording(model.step))
    model.step()
    assert model.logits.any()


@pytest.mark.parametrize(
    ("tensor", "value", "message"),
    [
        ("rows", 2, "row 2"),
        ("positions", -1, "position -1"),
        ("positions", 48, "position 48"),
        ("page_table", 6, "page 6"),
    ],
)
def test_a_replay_refuses_a_placement_out_of_range(tensor, value, message):
    model = Model()
    replay = cpu.Recording(model.step)
    getattr(model.batch, tensor)[1] = value
    with pytest.raises(IndexError, match=message):
        replay()
