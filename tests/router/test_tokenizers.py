"""Tokenizers in each form that they are published in."""

import asyncio
import io
import json
import random
import re

import pytest
import sentencepiece
from tokenizers import Tokenizer

from shardline_protos.inference_pb2 import ChatMessage
from shardline_router.errors import StartError
from shardline_router.text.chat import Chat
from shardline_router.text.detokenizer import Detokenizer
from shardline_router.text.parsing.lark import json_grammar, regex_grammar
from tests.rig.checkpoints import PROSE, VOCABULARY
from tests.router.folders import edit, resolve, with_own_code, write

TEXTS = [PROSE, " a", "two  spaces\n\n\tand a tab ", "naïve 🦓 Ωmega \0 1234", '{"the": [1, 2]}']
HELLO = [ChatMessage(role="user", content="Hello")]
PIECES = 400
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant{{ '\\n' }}"
)


def encode(model, text):
    return asyncio.run(model.tokenizer.encode(text))


def only_sentencepiece(folder, **options):
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([PROSE, *TEXTS[2:3]]),
        model_writer=written,
        model_type="bpe",
        vocab_size=PIECES,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **options,
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(written.getvalue())
    edit(folder / "config.json", vocab_size=PIECES, eos_token_id=2)
    edit(folder / "generation_config.json", eos_token_id=2)
    return sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())


def as_llama(folder):
    write(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True)
    return only_sentencepiece(folder)


def with_no_config(folder):
    (folder / "tokenizer_config.json").unlink()
    return only_sentencepiece(folder)


def as_internlm2(folder, **options):
    """Laid out as internlm/internlm2_5-7b-chat is, but without the code that it names."""
    pieces = only_sentencepiece(folder, user_defined_symbols=["[U0]", "[U1]", "ache"], **options)
    added = {0: "<unk>", 1: "<s>", 2: "</s>", 3: "<|im_end|>", 4: "<|im_start|>"}
    (folder / "chat_template.jinja").unlink()
    edit(folder / "config.json", model_type="internlm2")
    write(
        folder / "tokenizer_config.json",
        tokenizer_class="InternLM2Tokenizer",
        auto_map={
            "AutoTokenizer": [
                "tokenization_internlm2.InternLM2Tokenizer",
                "tokenization_internlm2_fast.InternLM2TokenizerFast",
            ]
        },
        added_tokens_decoder={
            n: {"content": token, "normalized": False, "special": True}
            for n, token in added.items()
        },
        additional_special_tokens=["<|im_start|>", "<|im_end|>"],
        add_bos_token=True,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        sp_model_kwargs=None,
        chat_template=CHATML,
    )
    return pieces


def as_internlm2_without_a_prefix(folder):
    return as_internlm2(folder, add_dummy_prefix=False)


@pytest.fixture(params=[as_llama, with_no_config, as_internlm2, as_internlm2_without_a_prefix])
def converted(request, folder):
    pieces = request.param(folder)
    return resolve(folder), pieces


def test_a_sentencepiece_file_encodes_and_streams_as_sentencepiece_does(converted):
    model, pieces = converted
    for text in TEXTS:
        assert encode(model, text) == pieces.encode(text, add_bos=True)
        # Output continues a prompt, so its first space is real.
        prompt, output = pieces.encode("a"), pieces.encode(text)
        detokenizer = Detokenizer(model.tokenizer.token_bytes, (), 0)
        assert "a" + "".join(map(detokenizer.feed, output)) == pieces.decode(prompt + output)
        answer = Detokenizer(model.tokenizer.token_bytes, (), 0, strip_spaces=model.spaces_stripped)
        assert "".join(map(answer.feed, output)) == pieces.decode(output)


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        (regex_grammar("the (shard|🦓){2} cache[0-9]"), "the (shard|🦓){2} cache[0-9]"),
        (regex_grammar(" a  b\n"), " a  b\n"),
        (json_grammar({"const": {"the router": "é 東"}}), r'\{"the router": "é 東"\}'),
    ],
    ids=["bytes", "spaces", "json"],
)
def test_any_walk_through_a_grammar_over_sentencepiece_matches_it(converted, grammar, pattern):
    (model, pieces), chance = converted, random.Random(0)
    for _ in range(5):
        matcher, tokens = asyncio.run(model.grammars.compile("regex", grammar, ())), []
        while tokens[-1:] != [2]:
            mask = int.from_bytes(matcher.mask(), "little")
            tokens.append(chance.choice([n for n in range(PIECES) if mask >> n & 1]))
            matcher.advance(tokens[-1])
        assert re.fullmatch(pattern, pieces.decode(pieces.encode("a") + tokens)[1:])


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("layout", [as_internlm2, as_internlm2_without_a_prefix])
def test_internlm2s_chat_tokens_take_the_ids_of_pieces_without_its_code(folder, layout, trusted):
    pieces, model = layout(folder), resolve(folder, trust_remote_code=trusted)
    turn, newline, reply = pieces.encode(["user\nHello", "\n", "assistant\n"])
    tokens = asyncio.run(model.tokenizer.encode_chat(Chat(HELLO), 0, False))
    assert tokens == [1, 4, *turn, 3, *newline, 4, *reply]
    assert model.tokenizer.token_bytes(3) == b""


def test_opts_vocabulary_and_merges_are_enough(folder):
    original = Tokenizer.from_file(str(folder / "tokenizer.json"))
    original.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    write(folder / "config.json", model_type="opt", vocab_size=VOCABULARY + 7)
    end = {"__type": "AddedToken", "content": "<|end|>", "normalized": True}
    names = dict.fromkeys(["bos_token", "eos_token", "unk_token"], end)
    write(folder / "tokenizer_config.json", add_bos_token=True, errors="replace", **names)
    model = resolve(folder)
    for text in TEXTS:
        assert encode(model, text) == [0, *original.encode(text).ids]
    assert model.tokenizer.token_bytes(VOCABULARY + 6) == b""  # OPT pads its embeddings.


@pytest.mark.parametrize("place", ["file", "config", "named in config", "named files"])
def test_the_chat_template_is_found_wherever_it_is_kept(folder, place):
    plain, tools = "plain {{ messages[0].content }}", "tools {{ tools[0].function.name }}"
    (folder / "chat_template.jinja").unlink()
    if "config" in place:
        named = [{"name": "default", "template": plain}, {"name": "tool_use", "template": tools}]
        edit(folder / "tokenizer_config.json", chat_template=named if "named" in place else plain)
    else:
        (folder / "chat_template.jinja").write_text(plain)
    if place == "named files":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(tools)
    template = resolve(folder).tokenizer.template
    assert template.render(Chat(HELLO)) == "plain Hello"
    if "named" in place:
        assert template.render(Chat(HELLO, [{"name": "f"}])) == "tools f"


def test_another_folders_tokenizer_replaces_the_models(folder, llama, tmp_path):
    pieces = as_llama(folder)
    with pytest.raises(StartError, match=f"--tokenizer has {PIECES} tokens.* has {VOCABULARY}"):
        resolve(llama, tokenizer=str(folder))
    (folder / "config.json").unlink()
    # Transformers would give a Qwen its own class of tokenizer, whatever the files say.
    write(tmp_path / "bare/config.json", model_type="qwen2", vocab_size=PIECES)
    model = resolve(tmp_path / "bare", tokenizer=str(folder))
    assert encode(model, PROSE) == pieces.encode(PROSE, add_bos=True)
    assert model.tokenizer_source == str(folder)
    with pytest.raises(StartError, match=r"--tokenizer: .* is neither a folder"):
        resolve(llama, tokenizer=str(tmp_path / "missing"))


@pytest.mark.parametrize("model_type", ["zebra", "llama"])
def test_a_config_or_tokenizer_that_needs_its_own_code_names_the_flag(folder, model_type):
    edit(with_own_code(folder) / "config.json", model_type=model_type)
    needed = "ZebraConfig" if model_type == "zebra" else "ZebraTokenizer"
    with pytest.raises(StartError, match=f"{needed}.*--trust-remote-code"):
        resolve(folder)


def test_code_that_transformers_has_a_class_for_is_not_needed(folder):
    clean = encode(resolve(folder), PROSE)
    given = json.loads((folder / "tokenizer_config.json").read_text())
    edit(with_own_code(folder) / "config.json", model_type="llama")
    edit(folder / "tokenizer_config.json", **given)
    assert encode(resolve(folder), PROSE) == clean
