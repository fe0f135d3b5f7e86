"""A GGUF model as its users meet it: on a hub, with its own tokenizer, and across failures."""

import asyncio
import re
import shutil

import pytest
import transformers
from huggingface_hub import snapshot_download

from shardline import LLM, SamplingParams
from shardline.outputs import join
from shardline_router.checkpoint.gguf.config import generation_config_of
from shardline_router.checkpoint.gguf.tokenizer import tokenizer_of
from tests.rig import oracle
from tests.rig.checkpoints import PROSE, SMOLLM, byte_level_tokenizer
from tests.rig.faults import FaultyServer, Unsupervised, outcome
from tests.rig.gguf_files import Converter
from tests.rig.hub import Hub
from tests.rig.local import served_model
from tests.rig.processes import Process
from tests.rig.quantized import dense

STEADY = {"seed": 1, "max_tokens": 30, "ignore_eos": True, "logprobs": 1}
PROMPT = oracle.random_prompt(100)


@pytest.fixture(scope="module")
def converter(tmp_path_factory):
    return Converter(dense(tmp_path_factory.mktemp("llama")))


def test_a_tag_fetches_one_file_which_outlives_a_kill_and_the_hub(converter, tmp_path):
    (folder := tmp_path / "published").mkdir()
    for name in "tiny-Q4_0", "tiny-Q8_0", "mmproj-tiny-Q4_0":
        converter.write(folder / f"{name}.gguf", name[-4:])
    converter.write(folder / "tiny-F16.gguf", "F16", lambda w: w.add_rope_dimension_count(2))
    with Hub(tmp_path / "home") as hub:
        hub.publish("someone/tiny-GGUF", folder)
        for tag, message in [
            ("Q5_K_M", "one of these: .*tiny-Q4_0.gguf"),
            ("UD-IQ2_M", "is IQ2_M"),
            ("F16", "rotates only part"),
        ]:
            with Process(
                "serve", f"someone/tiny-GGUF:{tag}", "--port", 0, "--http-port", 0, env=hub.env
            ) as refused:
                assert refused.wait() == 1
                assert re.search(message, refused.output)
        with FaultyServer("someone/tiny-GGUF:q4_0", "--tp", 2, env=hub.env) as server:
            assert hub.downloads == ["someone/tiny-GGUF/tiny-Q4_0.gguf"]
            asked, tripwire = hub.requests, server.arm(115, 1)
            killed = outcome(server.client.generate(PROMPT, **STEADY))
            assert not tripwire.exists()
            assert outcome(server.client.generate(PROMPT, **STEADY)) == killed
            assert hub.requests == asked


@pytest.mark.full
def test_a_shrunk_group_divides_the_blocks_anew(converter, tmp_path):
    path = converter.write(tmp_path / "m.gguf", "Q5_1")
    twin, flags = converter.twin_of(path, tmp_path / "twin"), ["--activation-dtype", "float32"]
    with Unsupervised(path, 4, "--shrink-after", 0.2, shard_flags=flags) as server:
        server.arm(110, 2)
        whole = join(server.client.generate(PROMPT, **STEADY | {"temperature": 0}))
        server.wait_for_ranks(0, 1, 3)
    oracle.assert_greedy_matches(twin, PROMPT, whole, 1e-3)


@pytest.mark.full
@pytest.mark.parametrize("flags", [("--quantization", "int4"), ("--activation-dtype", "bfloat16")])
def test_other_modes_keep_their_bits_across_a_kill(converter, flags):
    with FaultyServer(converter.folder, "--tp", 2, *flags, armed=[(115, 0)]) as server:
        killed, again = (outcome(server.client.generate(PROMPT, **STEADY)) for _ in range(2))
        assert killed == again
        server.wait_until_ready(after_epoch=1)


def test_its_tokenizer_and_template_are_the_originals(converter, tmp_path):
    source = shutil.copytree(converter.folder, tmp_path / "source")
    original = byte_level_tokenizer()
    original.add_special_tokens({"additional_special_tokens": ["<\uff5cUser\uff5c>"]})
    original.add_tokens(["<think>", "a b"])
    original.save_pretrained(source)
    model = served_model(Converter(source).write(tmp_path / "m.gguf"))
    text = PROSE + "<\uff5cUser\uff5c><think>a b<|turn|>"
    assert asyncio.run(model.tokenizer.encode(text)) == original.encode(text)
    assert model.tokenizer.template.source == original.chat_template
    assert model.end_token_ids == {original.eos_token_id}


def test_a_sentencepiece_vocabulary_starts_with_its_bos_and_stops_at_a_turns_end():
    pieces = ["<unk>", "<s>", "</s>", "<end_of_turn>", "▁", "a", "b", "▁a", "ab", "▁ab"]
    metadata = {
        "general.architecture": "llama",
        "general.sampling.temp": 0.5,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": pieces,
        "tokenizer.ggml.scores": [-float(n) for n in range(len(pieces))],
        "tokenizer.ggml.token_type": [2, 3, 3, 3] + [1] * 6,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }
    assert tokenizer_of(metadata).backend_tokenizer.encode("ab b").ids == [1, 9, 4, 6]
    bare = metadata | {
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.ggml.add_space_prefix": False,
    }
    assert tokenizer_of(bare).backend_tokenizer.encode("ab a").ids == [8, 7]
    defaults = generation_config_of(metadata)
    assert (defaults["eos_token_id"], defaults["temperature"]) == ([2, 3], 0.5)


def test_llama_3_starts_with_its_bos_unasked_and_a_letter_named_as_padding_stays_text():
    given = {
        "model": "gpt2",
        "pre": "llama-bpe",
        "tokens": ["!", "1", "11", "<|begin_of_text|>"],
        "merges": ["1 1"],
        "token_type": [1, 1, 1, 3],
        "bos_token_id": 3,
        "padding_token_id": 0,
    }
    tokenizer = tokenizer_of({f"tokenizer.ggml.{key}": value for key, value in given.items()})
    assert tokenizer.encode("1111!") == [3, 2, 1, 1, 0]  # Digits go three at a time.
    assert tokenizer.decode([3, 1, 0], skip_special_tokens=True) == "1!"


@pytest.mark.full
def test_a_real_model_answers_from_a_file_with_nothing_beside_it(tmp_path):
    folder = snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"])
    path = Converter(folder).write(tmp_path / "smol.gguf", "Q8_0", pre="smollm")
    chat = [{"role": "user", "content": "What is the capital of France?  1234 (be brief)"}]
    with LLM(path) as llm:
        [result] = llm.chat(chat, SamplingParams(temperature=0, max_tokens=60))
        assert (
            llm.get_tokenizer()
            .decode(result.outputs[0].token_ids)
            .startswith(result.outputs[0].text)
        )
    # By its file, since transformers' class for it leaves out the rule that splits digits.
    original = transformers.TokenizersBackend.from_pretrained(SMOLLM)
    expected = original.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert result.prompt_token_ids == expected
    assert "Paris" in result.outputs[0].text
    assert result.outputs[0].finish_reason == "stop"
