"""EAGLE-3 heads and MTP layers, against a float64 reference of their published designs."""

import pytest
import torch

from shardline_router.errors import StartError as RouterError
from shardline_shard.errors import StartError
from shardline_shard.runner.drafting import Drafting
from tests.rig.checkpoints import edit_weights, save_llama
from tests.rig.families import FAMILIES
from tests.rig.heads import MTP_FAMILIES, eagle3, reference, with_mtp
from tests.rig.local import LocalEngine, served_model
from tests.rig.oracle import random_prompt
from tests.rig.simulation import Guesser, Trusted

full = pytest.mark.full


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("target"), num_hidden_layers=8)


class Alternating(Trusted):
    """Right drafts of the router's come between the head's, which a random one never has."""

    def __init__(self, whole):
        super().__init__(3, catches_up=False)
        self.guesser = Guesser(whole, 3, 5)

    def propose(self, tokens, most):
        return (self.guesser if len(tokens) % 3 == 0 else super()).propose(tokens, most)


def check(folder, head, monkeypatch, ranks=1, max_tokens=14, **settings):
    """Every pass's logits must be the reference's, and the output that of a plain run."""
    config = {"method": "eagle3", "model": head} if head else {"method": "mtp"}
    settings |= {"ranks": ranks, "max_num_batched_tokens": 16}
    engine, seen = LocalEngine(folder, speculative_config=config, **settings), []
    runner, draft = engine.runner, Drafting.draft
    output, table = runner.drafter.output, runner._rows

    def watched(self, plan):
        if self is not runner._drafting:
            return draft(self, plan)
        sampler, logits = self._sampler, []

        def sample(*arguments):
            sampled = sampler(*arguments)
            logits.append(output.last_logits(len(arguments[1].rows), True).clone())
            return sampled

        self._sampler = sample
        passes, self._sampler = draft(self, plan), sampler
        for n, (row, depth) in enumerate(zip(plan.rows, plan.depths, strict=True)):
            tokens = table.tokens[row, : table.lengths[row] + 1 + depth].tolist()
            seen.append((tokens[:-depth], tokens[-depth:-1], [each[n] for each in logits[:depth]]))
        return passes

    monkeypatch.setattr(Drafting, "draft", watched)
    prompts = [random_prompt(37), random_prompt(2)]
    requests = [engine.request(p, seed=1, logprobs=1, max_tokens=max_tokens) for p in prompts]
    plain = LocalEngine(folder, **settings).run(requests)
    wholes = [[*prompt, *each.token_ids] for prompt, each in zip(prompts, plain, strict=True)]
    drafted = engine.run(requests, [*map(Alternating, wholes)])
    assert [each.token_ids for each in drafted] == [each.token_ids for each in plain]
    assert drafted == plain or "kernels" in settings

    expected = reference(folder, head)
    assert any(len(logits) == 3 for *_, logits in seen)
    for tokens, drafts, logits in seen[:: -(-len(seen) // 5)]:
        ours = torch.stack(logits).double()
        torch.testing.assert_close(ours, expected(tokens, drafts), atol=2e-3, rtol=1e-3)


HEADS = [
    ("original", 1, {}),
    ("speculators", 2, {}),
    *(
        pytest.param(format, ranks, changes, marks=full)
        for ranks in (1, 3)
        for format, changes in [
            ("specforge", {}),
            ("specforge", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 6]}}),
            ("specforge", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [3, 5, 8]}}),
            ("specforge", {"eagle_config": {"use_aux_hidden_state": False}}),
            ("specforge", {"draft_vocab_size": None}),
            ("specforge", {"draft_vocab_size": None, "lm_head": False}),
            ("specforge", {"hidden_size": 54}),
            ("speculators", {"norm_before_residual": False}),
            ("speculators", {"eagle_aux_hidden_state_layer_ids": [0, 4]}),
            ("speculators", {"norm_before_fc": True, "fc_norm": True, "norm_output": True}),
            ("speculators", {"model_type": "qwen3", "num_hidden_layers": 2}),
        ]
    ),
]


@pytest.mark.parametrize(("format", "ranks", "changes"), HEADS, ids=str)
def test_an_eagle3_head_drafts_as_published(target, tmp_path, monkeypatch, format, ranks, changes):
    check(target, eagle3(tmp_path, target, format, **changes), monkeypatch, ranks)


@full
@pytest.mark.parametrize("kind", ["mistral", "gemma2"])
def test_an_eagle3_head_reads_a_target_with_windows(tmp_path, monkeypatch, kind):
    folder = FAMILIES[kind](tmp_path / "target", num_hidden_layers=8)
    check(folder, eagle3(tmp_path / "head", folder, "specforge"), monkeypatch)


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        pytest.param(
            family, n, marks=() if (family, n) in (("qwen3.5", 2), ("deepseek", 1)) else full
        )
        for family in MTP_FAMILIES
        for n in (1, 2)
    ],
)
def test_an_mtp_layer_drafts_as_published(tmp_path, monkeypatch, family, ranks):
    check(with_mtp(tmp_path, family), None, monkeypatch, ranks)


@full
@pytest.mark.triton
@pytest.mark.parametrize("method", ["eagle3", "mtp"])
def test_heads_draft_as_published_on_the_triton_kernels(tmp_path, monkeypatch, method):
    if method == "mtp":
        folder, head = with_mtp(tmp_path, "qwen3.5"), None
    else:
        folder = save_llama(tmp_path / "target")
        taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
        head = eagle3(tmp_path / "head", folder, "speculators", **taps)
    check(folder, head, monkeypatch, max_tokens=7, kernels="triton")


def test_a_head_for_another_model_is_refused_by_name(target, tmp_path):
    head = eagle3(tmp_path / "head", target, "speculators", eagle_aux_hidden_state_layer_ids=[2, 7])
    for other, fault in [
        ({"hidden_size": 90}, "reads hidden states 72 wide, and the model's are 90"),
        ({"vocab_size": 400}, "it is for 331 tokens, and the model has 400"),
        ({}, r"it reads the layers \[2, 7\], and the model has 2"),
    ]:
        folder = save_llama(tmp_path / str(len(fault)), **other)
        with pytest.raises(
            RouterError, match=f"--speculative-config: {head} does not fit.*{fault}"
        ):
            served_model(folder, (), f'{{"model": "{head}"}}')
    with pytest.raises(RouterError, match="is a head, not a whole model; its method is eagle3"):
        served_model(target, (), f'{{"method": "draft_model", "model": "{head}"}}')

    edit_weights(head, lambda tensors: tensors["d2t"].add_(300))
    with pytest.raises(StartError, match=f"the drafter {head}: d2t leads outside"):
        LocalEngine(target, speculative_config={"model": head})


def test_a_drafter_that_cannot_work_is_refused_by_name(llama, tmp_path):
    hybrid = FAMILIES["qwen3.5"](tmp_path / "hybrid")
    for folder, config, fault in [
        (llama, {"method": "mtp"}, "mtp needs a native Qwen3.5, .* and the model is llama"),
        (hybrid, {"method": "mtp"}, "the checkpoint has no MTP layer"),
        (llama, {"model": hybrid}, f"{hybrid}: a draft model cannot have recurrent layers"),
    ]:
        with pytest.raises(StartError, match=f"--speculative-config: .*{fault}"):
            LocalEngine(folder, speculative_config=config)
