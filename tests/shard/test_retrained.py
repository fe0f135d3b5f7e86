"""Adapters with `modules_to_save` or `trainable_token_indices`, against peft."""

import shutil

import pytest
import torch

from shardline import RequestError
from shardline.outputs import join
from shardline_shard.errors import StartError
from tests.rig import oracle
from tests.rig.checkpoints import VOCABULARY, edit_config, edit_weights, save_llama
from tests.rig.families import FAMILIES, save_adapter
from tests.rig.faults import FaultyServer
from tests.rig.heads import with_mtp
from tests.rig.local import LocalEngine
from tests.rig.simulation import Trusted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SCORED = {"temperature": 0, "logprobs": 3, "prompt_logprobs": 2}
WEIGHTS, FULL = "adapter_model.safetensors", pytest.mark.full
PROMPT = oracle.random_prompt(20)
TOKENS = [PROMPT[3], 330, PROMPT[9], 0]
NORMS = ["input_layernorm", "post_attention_layernorm", "norm"]
STYLES = {
    "everything": {"modules_to_save": ["embed_tokens", "lm_head", *NORMS]},
    "plain": {},
    "embedding": {"modules_to_save": ["embed_tokens"]},
    "head": {"modules_to_save": ["lm_head", "k_proj", "down_proj"]},
    "tokens": {"trainable_token_indices": TOKENS},
}
TIED_STYLES = {
    "kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "head's tokens": {"trainable_token_indices": {"lm_head": TOKENS}},
    "same tokens": {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": TOKENS}},
    "other tokens": {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": [5, 200]}},
}


def save_all(folder, base, styles):
    return {
        name: save_adapter(folder / name, base, seed, **{"target_modules": ["q_proj"]} | style)
        for seed, (name, style) in enumerate(styles.items())
    }


def flags(adapters):
    return [f"{name}={folder}" for name, folder in adapters.items()]


def assert_one_batch_agrees(base, adapters, prompt=PROMPT, max_tokens=6, **settings):
    engine, sources = LocalEngine(base, lora=flags(adapters), **settings), {"": base} | adapters
    requests = [engine.request(prompt, model=n, max_tokens=max_tokens, **SCORED) for n in sources]
    for source, whole in zip(sources.values(), engine.run(requests), strict=True):
        oracle.assert_agrees(source, prompt, whole)


@pytest.fixture(scope="module")
def adapters(llama, tmp_path_factory):
    return save_all(tmp_path_factory.mktemp("retrained"), llama, STYLES)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=FULL), 2, pytest.param(10, marks=FULL)])
def test_retrained_adapters_and_others_in_one_batch_agree_with_peft(llama, adapters, ranks):
    assert_one_batch_agrees(llama, adapters, ranks=ranks)


@FULL
@pytest.mark.triton
def test_they_agree_on_the_triton_kernels(llama, adapters):
    some = {name: adapters[name] for name in ("plain", "everything")}
    assert_one_batch_agrees(llama, some, [5, 6], max_tokens=1, kernels="triton")


@pytest.mark.parametrize(
    ("styles", "settings"),
    [
        ({name: STYLES[name] for name in ("embedding", "tokens")}, {}),
        pytest.param(STYLES | TIED_STYLES, {"ranks": 3}, marks=FULL),
        pytest.param(
            TIED_STYLES | {"ends": {"modules_to_save": ["embed_tokens", "lm_head"]}},
            {"model_impl": "transformers"},
            marks=FULL,
        ),
    ],
)
def test_a_tied_head_follows_the_embedding_just_where_it_does_in_peft(
    tied, tmp_path, styles, settings
):
    assert_one_batch_agrees(tied, save_all(tmp_path, tied, styles), **settings)


@pytest.mark.parametrize(
    ("family", "adapted", "saved"),
    [
        ("gpt2", "c_fc", ["wte", "wpe", "c_attn", "c_proj"]),
        *(
            pytest.param(*case, marks=FULL)
            for case in [
                ("opt, norms after", "q_proj", ["embed_positions", "fc2", "project_out"]),
                ("gemma3", "q_proj", ["embed_tokens", "lm_head"]),
                ("gemma4, shared kv", "q_proj", ["embed_tokens_per_layer"]),
                ("qwen3", "q_proj", ["v_proj", "o_proj"]),
                ("qwen3 moe", "q_proj", ["gate"]),
                ("qwen3 next", "q_proj", ["in_proj_qkvz"]),
                ("deepseek fp8, yarn", "o_proj", ["q_b_proj"]),
            ]
        ),
    ],
)
def test_every_norm_of_other_families_may_be_retrained(tmp_path, family, adapted, saved):
    base = FAMILIES[family](tmp_path / "base")
    modules = oracle.reference_model(base).named_modules()
    norms = {name.rpartition(".")[2] for name, each in modules if "Norm" in type(each).__name__}
    style = {"target_modules": [adapted], "modules_to_save": [*saved, *sorted(norms)]}
    assert_one_batch_agrees(base, save_all(tmp_path, base, {"a": style}), ranks=2)


def test_a_retrained_adapter_changes_no_bit_of_other_requests(llama, adapters):
    beside = LocalEngine(llama, lora=flags(adapters))
    _, whole = beside.run([beside.request(PROMPT, model=n, **SCORED) for n in ("everything", "")])
    assert whole == LocalEngine(llama).generate(PROMPT, **SCORED)


@FULL
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_table_that_was_trained_under_its_lora_is_served(llama, tied, tmp_path, is_tied):
    base = tied if is_tied else llama
    adapters = save_all(tmp_path, base, {"a": {"target_modules": ["lm_head"]}})
    head = "base_model.model.lm_head.base_layer.weight"
    edit_weights(adapters["a"], lambda tensors: tensors[head].mul_(1.5), WEIGHTS)
    assert_one_batch_agrees(base, adapters, ranks=2)


@FULL
@pytest.mark.parametrize("style", ["everything", "tokens"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_tokens_that_a_retrained_table_appends_are_left_out(llama, tied, tmp_path, is_tied, style):
    import peft

    base, options = tied if is_tied else llama, STYLES[style]
    if style == "tokens":
        options = {"trainable_token_indices": [VOCABULARY + 1, *TOKENS]}
    model = oracle.load_reference(base, torch.float32)
    model.resize_token_embeddings(VOCABULARY + 2)
    model = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter += torch.randn_like(parameter) / 10
        logits = model(torch.tensor([PROMPT])).logits[0, :-1, :VOCABULARY]
    model.save_pretrained(tmp_path)
    engine = LocalEngine(base, ranks=2, lora=[f"a={tmp_path}"])
    scores = engine.generate(PROMPT, model="a", max_tokens=1, **SCORED).prompt_logprobs
    oracle.assert_scores_match(scores, PROMPT[1:], logits.log_softmax(-1), 1e-3)


@FULL
def test_they_keep_their_bits_under_a_drafter_that_borrows_their_tables(tmp_path):
    base = with_mtp(tmp_path / "base", "glm4 moe")
    lora = flags(
        save_all(tmp_path, base, {name: STYLES[name] for name in ("everything", "tokens")})
    )
    drafting = LocalEngine(base, lora=lora, speculative_config={"method": "mtp"})
    requests = [drafting.request(PROMPT, model=n, **SCORED) for n in ("everything", "", "tokens")]
    expected = LocalEngine(base, lora=lora).run(requests)
    assert drafting.run(requests, [Trusted(3) for _ in requests]) == expected


@FULL
def test_stages_serve_them_across_a_kill_and_a_live_load_is_refused(tied, tmp_path):
    adapters = save_all(tmp_path, tied, STYLES)
    live = adapters.pop("plain")
    arguments = [word for flag in flags(adapters) for word in ("--lora", flag)]
    arguments += "-pp", 2, "--allow-runtime-updates"
    with FaultyServer(tied, *arguments, armed=[(23, 1)]) as server:
        server.client.load_lora_adapter("live", str(live))
        for name, source in (adapters | {"live": live}).items():
            whole = join(server.client.generate(PROMPT, model=name, max_tokens=6, **SCORED))
            oracle.assert_agrees(source, PROMPT, whole)
        server.wait_until_ready(after_epoch=1)
        for path in adapters.values():
            with pytest.raises(
                RequestError, match=r"has \S+, so it can only be loaded with --lora"
            ):
                server.client.load_lora_adapter("late", str(path))


TABLE, NORM = (f"base_model.model.model.{name}.weight" for name in ("embed_tokens", "norm"))


@pytest.mark.parametrize(
    ("name", "config", "change", "message"),
    [
        ("everything", {"modules_to_save": "norm"}, len, "modules_to_save 'norm'; it must be a"),
        ("everything", {}, lambda t: t.pop(NORM), "no tensor norm.weight, but modules_to_save"),
        ("everything", {}, lambda t: t.update({NORM: t[NORM][1:]}), r"norm.weight .* shape \[71\]"),
        ("embedding", {}, lambda t: t.update({TABLE: t[TABLE][1:]}), r"shape \[330, 72\]"),
        ("embedding", {}, lambda t: t.update({TABLE: t[TABLE].char()}), "is torch.int8"),
        ("embedding", {}, lambda t: t[TABLE][5].div_(0), "embed_tokens that are not finite"),
        ("embedding", {}, lambda t: t.update(score=torch.ones(2)), "score; modules_to_save may"),
        ("tokens", {"trainable_token_indices": [1, 2, 3, -1]}, len, "it must list the token ids"),
        ("tokens", {"trainable_token_indices": {"wte": TOKENS}}, len, "it must list the token ids"),
        ("tokens", {"trainable_token_indices": [1]}, len, r"has shape \[4, 72\]"),
        ("plain", {"trainable_token_indices": [1]}, len, "trainable_token_indices, but no"),
    ],
)
def test_a_damaged_one_is_refused(llama, adapters, tmp_path, name, config, change, message):
    folder = shutil.copytree(adapters[name], tmp_path / "a")
    edit_config(folder, "adapter_config.json", **config)
    edit_weights(folder, change, WEIGHTS)
    with pytest.raises(StartError, match=message):
        LocalEngine(llama, lora=[f"a={folder}"])
