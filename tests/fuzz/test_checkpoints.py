"""A damaged checkpoint loads or is refused by name, whatever counts and sizes it claims."""

import json
import shutil
import struct
import tracemalloc
from contextlib import contextmanager, suppress

import gguf
import pytest
import torch

from shardline_protos import wire_pb2 as wire
from shardline_protos.gguf_header import GgufError, read_header
from shardline_router.errors import StartError as RouterError
from shardline_router.model import resolve_model
from shardline_router.settings import RouterSettings
from shardline_shard.devices import open_device
from shardline_shard.errors import StartError
from shardline_shard.settings import ShardSettings
from shardline_shard.weights.files import weight_files
from shardline_shard.weights.identity import WeightFile
from shardline_shard.weights.mapping import MappedFiles
from tests.fuzz.mutator import TEXTS
from tests.rig.checkpoints import edit_config, save_llama
from tests.rig.families import FAMILIES
from tests.rig.gguf_files import Converter
from tests.rig.local import load

Kind = gguf.GGUFValueType
SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
MORE_FAMILIES = ["gpt2", "qwen3 moe", "gemma3", "phi3", "deepseek", "gpt-oss"]
OFTEN_THERE = {
    "generation_config.json": {"temperature": 0.5, "top_k": 5, "eos_token_id": [0, 1]},
    "tokenizer_config.json": {"add_bos_token": False, "bos_token": "<|turn|>"},
}
MORE_CONFIGS = [(family, "config.json") for family in MORE_FAMILIES]
MORE_CONFIGS += [("llama", file) for file in OFTEN_THERE]
OPTIONAL = {
    "general.alignment": 32,
    "general.sampling.temp": 0.5,
    "general.sampling.top_k": 5,
    "split.count": 1,
    "llama.expert_count": 0,
    "llama.attention.sliding_window": 64,
    "llama.rope.scaling.type": "yarn",
    "llama.rope.scaling.factor": 2.0,
    "llama.rope.scaling.original_context_length": 1024,
    "llama.rope.scaling.yarn_beta_fast": 32.0,
    "tokenizer.chat_template.tools": "{{ tools }}",
    "tokenizer.ggml.add_bos_token": False,
    "tokenizer.ggml.eot_token_id": 1,
    "tokenizer.ggml.scores": [0.0] * 331,
}


@pytest.fixture(scope="module")
def converter(tmp_path_factory):
    return Converter(save_llama(tmp_path_factory.mktemp("llama"), **SHAPE, **HEADS))


@pytest.fixture(scope="module")
def valid(converter):
    return converter.write(converter.folder / "valid.gguf", "Q8_0")


def packed(value):
    """Its type and bytes. The library's writer refuses much of what a file can hold."""
    if isinstance(value, str):
        return Kind.STRING, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        kinds, parts = zip(*map(packed, value), strict=True) if value else ([Kind.STRING], [])
        return Kind.ARRAY, struct.pack("<IQ", kinds[0], len(parts)) + b"".join(parts)
    if isinstance(value, bool | float):
        kind, code = (Kind.BOOL, "<?") if isinstance(value, bool) else (Kind.FLOAT64, "<d")
        return kind, struct.pack(code, value)
    if not isinstance(value, int):
        return packed([])
    if 0 <= value < 2**32:
        return Kind.UINT32, struct.pack("<I", value)
    return Kind.INT64 if value < 0 else Kind.UINT64, struct.pack("<Q", value % 2**64)


class Rewriter:
    """Writes a file again with other metadata, and with its tensors in other shapes."""

    def __init__(self, valid, path):
        self.path, reader = path, gguf.GGUFReader(valid)
        self.metadata = {k: f.contents() for k, f in reader.fields.items() if k[:5] != "GGUF."}
        self._data, start = valid.read_bytes()[reader.data_offset :], reader.data_offset
        self._tensors = {
            t.name: (t.shape.tolist(), t.tensor_type, t.data_offset - start) for t in reader.tensors
        }
        self._tensors["rope_freqs.weight"] = [8], 0, self._tensors["output_norm.weight"][2]

    def any_changes(self, dice):
        known = self.metadata | OPTIONAL
        changes = {key: known[key] for key in dice.sample(sorted(OPTIONAL), 3)}
        changes |= dice.choice([{}] * 4 + [{"tokenizer.ggml.model": "llama"}])
        if dice.random() < 0.2:
            shape, *_ = self._tensors[name := dice.choice(sorted(self._tensors))]
            return changes | {name: dice.splice(shape, [[0], [1], [32], [dice.integer() % 2**64]])}
        return changes | {(key := dice.choice(sorted(known))): dice.value(known[key])}

    def write(self, changes):
        metadata = {k: v for k, v in (self.metadata | changes).items() if k not in self._tensors}
        metadata = {key: value for key, value in metadata.items() if value is not None}
        header = struct.pack("<4sIQQ", b"GGUF", 3, len(self._tensors), len(metadata))
        for key, value in metadata.items():
            kind, data = packed(value)
            header += packed(key)[1] + struct.pack("<I", kind) + data
        for name, (shape, kind, offset) in self._tensors.items():
            shape = changes.get(name, shape)
            header += packed(name)[1]
            header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)
        self.path.write_bytes(header + bytes(-len(header) % 32) + self._data)
        return self.path


@pytest.fixture
def rewriter(valid, tmp_path):
    return Rewriter(valid, tmp_path / "m.gguf")


@contextmanager
def refused_as(kind, name):
    """The block may end in that kind of error, if it has the name."""
    try:
        yield
    except kind as error:
        if name not in str(error):
            raise


def start(path):
    """As far as a router and a shard go before they serve."""
    settings = ShardSettings(device="cpu", kv_cache_tokens=64, max_num_seqs=1, enforce_eager=True)
    spec = resolve_model(RouterSettings(model=str(path))).spec
    spec.max_model_len = min(spec.max_model_len, 64)
    return load(spec, settings, open_device(settings))


def test_any_gguf_header_is_read_as_the_library_reads_it_or_is_named(fuzz, valid, tmp_path):
    whole, path, reader = valid.read_bytes(), tmp_path / "m.gguf", gguf.GGUFReader(valid)
    header, data = whole[: reader.data_offset], whole[reader.data_offset :]
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
    counts = [f.offset + sum(p.nbytes for p in f.parts[:n]) for f in fields for n in range(6)]

    def damage(dice):
        return dice.choice([dice.splice(header), dice.overwrite(header, dice.choice([counts, ()]))])

    def check(damaged):
        path.write_bytes(damaged + data)
        with refused_as(GgufError, "m.gguf"):
            ours, theirs = read_header(path, "m.gguf").tensors, gguf.GGUFReader(path).tensors
            assert ours == read_header(path, "m.gguf", arrays=False).tensors
            places = [(each.name, each.data_offset, each.n_bytes) for each in theirs]
            assert [(each.name, each.offset, each.bytes) for each in ours.values()] == places

    fuzz(60, damage, check)


def test_any_gguf_metadata_gives_a_model_or_a_refusal(fuzz, rewriter):
    def check(changes):
        with suppress(RouterError, StartError):
            start(rewriter.write(changes))

    assert start(rewriter.write(OPTIONAL)).capacity.sequence_tokens == 64
    fuzz(15, rewriter.any_changes, check)


@pytest.mark.parametrize(
    ("family", "file"),
    [
        ("llama", "config.json"),
        *(pytest.param(*each, marks=pytest.mark.full) for each in MORE_CONFIGS),
    ],
)
def test_any_config_gives_a_model_or_a_refusal(fuzz, tmp_path, family, file):
    valid = json.loads((path := FAMILIES[family](tmp_path) / file).read_text())
    valid |= OFTEN_THERE.get(file, {})

    def damage(dice):
        return {(key := dice.choice(sorted(valid))): dice.value(valid[key])}

    def check(changes):
        path.write_text(json.dumps(valid | changes))
        with suppress(RouterError, StartError):
            start(tmp_path)

    fuzz(4, damage, check)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_any_pickle_gives_tensors_or_is_named(fuzz, tmp_path):
    torch.save({"a": torch.ones(2, 3), "b": torch.ones(4).half()}, path := tmp_path / "m.bin")
    whole = path.read_bytes()
    pickled = range(whole.index(b"\x80\x02"), whole.index(b"PK", 4))

    def check(damaged):
        path.write_bytes(damaged)
        assert all(view.nbytes <= len(whole) for view in views_of(path))

    fuzz(40, lambda dice: dice.overwrite(whole, dice.choice([pickled, ()])), check)


def views_of(path):
    """None, if the file is refused by name."""
    with refused_as(StartError, path.name):
        files = MappedFiles([WeightFile(path, path)])
        return [files.view(name, [*map(slice, shape)]) for name, shape in files.shapes.items()]
    return []


def test_any_safetensors_header_gives_tensors_or_is_named(fuzz, converter, tmp_path):
    whole, path = (converter.folder / "model.safetensors").read_bytes(), tmp_path / "m.safetensors"
    end = 8 + int.from_bytes(whole[:8], "little")
    types = ["F4", "F6_E2M3", "F8_E8M0", "C64", "U32", "I32", "BOOL"]

    def damage(dice):
        text = json.dumps(dice.value(json.loads(whole[8:end])))
        text = dice.choice([text, text, dice.splice(text, TEXTS)])
        text = dice.choice([text, text.replace("F32", dice.choice(types), 1)]).encode()
        header = struct.pack("<Q", len(text)) + text
        return dice.choice([header, header, dice.overwrite(whole[:end], dice.choice([[0], ()]))])

    def check(damaged):
        path.write_bytes(damaged + whole[end:])
        assert sum(view.nbytes for view in views_of(path)) <= len(damaged) + len(whole) - end

    fuzz(100, damage, check)


def files_listed_in(folder, index):
    (folder / "model.safetensors.index.json").write_bytes(index)
    return weight_files(wire.Model(source=str(folder)), lambda _: None)


def test_any_index_gives_files_of_the_model_or_is_named(fuzz, tmp_path):
    index = {"metadata": {"total_size": 2}, "weight_map": {"a": "1.bin", "b": "2.bin"}}
    for name in index["weight_map"].values():
        (tmp_path / name).touch()

    def damage(dice):
        text = json.dumps(dice.value(index)).encode()
        return dice.choice([text, text, dice.splice(text, [b"[" * 9999]), dice.overwrite(text)])

    def check(damaged):
        with refused_as(StartError, str(tmp_path)):
            files = files_listed_in(tmp_path, damaged)
            assert {path.name for path in files.values()} <= {"1.bin", "2.bin"}

    fuzz(100, damage, check)


@pytest.mark.parametrize("name", [1, "a" * 300, "a\0", "\ud800"])
def test_an_index_that_lists_what_no_file_is_called_is_named(tmp_path, name):
    with pytest.raises(StartError, match=r"index\.json lists .*not the name of a file"):
        files_listed_in(tmp_path, json.dumps({"weight_map": {"a": name}}).encode())


def test_an_index_that_is_too_deep_for_python_is_named(tmp_path):
    with pytest.raises(StartError, match=r"index\.json is not a valid index"):
        files_listed_in(tmp_path, b"[" * 9999)


def test_a_pickle_that_pops_an_empty_stack_is_named(tmp_path):
    (path := tmp_path / "m.bin").write_bytes(b"\x80\x02R.")
    with pytest.raises(StartError, match=r"m\.bin is truncated or damaged"):
        MappedFiles([WeightFile(path, path)])


def header(tensors, keys, *rest):
    return struct.pack("<4sIQQ", b"GGUF", 3, tensors, keys) + b"".join(rest)


def array_of(kind, count):
    return header(0, 1, packed("k")[1], struct.pack("<IIQ", Kind.ARRAY, kind, count))


def tensor(*shape, offset=0):
    info = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, offset)
    return header(1, 0, packed("t")[1], info)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (header(2**25, 0), "claims 33,554,432 tensors"),
        (header(0, 1, struct.pack("<Q", 2**29)), "bytes of header"),
        (array_of(Kind.UINT8, 2**29), "claims 536,870,912 elements"),
        (array_of(Kind.STRING, 2**26), "claims 67,108,864 elements"),
        (array_of(Kind.STRING, 1) + struct.pack("<Q", 2**29), "bytes of header"),
        (tensor(8, offset=2**64 - 32), "it ends before t does"),
        (tensor(2**32, 2**32), "it ends before t does"),
        (tensor(), r"t is F32 of shape \[\]"),
        (struct.pack(">4sIQQ", b"GGUF", 3, 1, 1), "big-endian"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_wrong_count_in_a_large_gguf_file_is_refused_in_little_memory(tmp_path, start, message):
    with (path := tmp_path / "m.gguf").open("wb") as file:
        file.write(start)
        file.truncate(2**30)  # a hole, which takes no room on the disk
    tracemalloc.start()
    try:
        with pytest.raises(GgufError, match=message):
            read_header(path, "m.gguf")
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 2**31}, "num_hidden_layers is 2147483648; the limit is 1,024"),
        ({"vocab_size": 2**24}, "vocab_size is 16777216; the limit"),
        ({"max_position_embeddings": 2**40}, "give the length to serve as --max-model-len"),
        ({"architectures": [True]}, "architectures must be a list of strings"),
        ({"dtype": []}, "dtype must be a string"),
        ({"n_head": -3}, "n_head is -3; it must be positive"),
        ({"intermediate_size": -32}, "no llama model can be built .* intermediate_size is -32"),
    ],
)
def test_an_absurd_config_is_refused_by_its_field(converter, tmp_path, changes, message):
    edit_config(folder := shutil.copytree(converter.folder, tmp_path / "model"), **changes)
    with pytest.raises((RouterError, StartError), match=message):
        start(folder)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("tokenizer.chat_template", 1, "chat_template is 1; it must be text"),
        ("split.count", [1], r"is damaged: split.count is \[1\]"),
        ("tokenizer.ggml.token_type", 1, "is damaged: tokenizer.ggml.token_type is 1"),
        ("rope_freqs.weight", [3], "no llama model can be built"),
    ],
)
def test_gguf_metadata_of_the_wrong_kind_is_named(rewriter, key, value, message):
    with pytest.raises((RouterError, StartError), match=message):
        start(rewriter.write({key: value}))


def test_a_token_that_is_too_long_for_grammars_does_not_stop_the_start(rewriter):
    tokens = [*rewriter.metadata["tokenizer.ggml.tokens"]]
    tokens[1] = "9" * 5000
    assert start(rewriter.write({"tokenizer.ggml.tokens": tokens})).capacity.pages
