"""The runner as a GPU drives it, with no GPU: Triton's kernels, padded batches, and no waiting."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from shardline.outputs import join
from shardline_kernels import gpu, reference
from shardline_protos import wire_pb2 as wire
from shardline_router.scheduling.sequence import Sequence
from shardline_shard.devices.cpu import CpuDevice
from shardline_shard.devices.cuda import CudaDevice
from shardline_shard.devices.interface import Bucket, Device
from shardline_shard.runner.warm_up import warm_up_steps
from shardline_shard.settings import ShardSettings
from tests.rig import oracle
from tests.rig.checkpoints import save_llama
from tests.rig.compiling import captured_launches
from tests.rig.families import FAMILIES, save_adapter
from tests.rig.heads import eagle3, with_mtp
from tests.rig.local import LocalEngine
from tests.rig.processes import Server, run

GREEDY = {"temperature": 0, "logprobs": 2, "ignore_eos": True}


class LikeCuda(CpuDevice):
    """CudaDevice's types, buckets, uploads and warm-up. A "graph" is the same call made again."""

    precision = CudaDevice.precision
    buckets, draw_buckets = CudaDevice.buckets, CudaDevice.draw_buckets
    upload, write = CudaDevice.upload, CudaDevice.write
    kernels = reference

    def __init__(self, settings):
        super().__init__(settings)
        self.recorded, self.replayed = [], []

    def _staging(self, shape, dtype):
        return torch.empty(shape, dtype=dtype)

    def record(self, forward, tokens):
        self.recorded.append(tokens)
        return lambda _: self.replayed.append(tokens) or forward()

    def cache_room(self, warm_up):
        warm_up()
        return 1 << 24


class PaddedDraws(LikeCuda):
    precision, kernels = CpuDevice.precision, CpuDevice.kernels


class Interpreted(LikeCuda):
    kernels = gpu


def test_every_step_replays_and_its_padding_disturbs_no_sequence(llama):
    sizes = {"max_num_seqs": 11, "max_num_batched_tokens": 40}
    engine = LocalEngine(llama, LikeCuda, dtype="float32", **sizes)
    prompts = [oracle.random_prompt(1 + 3 * n) for n in range(14)]
    requests = [engine.request(p, max_tokens=30 - 2 * n, **GREEDY) for n, p in enumerate(prompts)]
    for prompt, whole in zip(prompts, engine.run(requests), strict=True):
        oracle.assert_greedy_matches(llama, prompt, whole, tolerance=1e-3)
    assert engine.device.recorded == [
        40,
        32,
        16,
        11,
        8,
        4,
        2,
        1,
        *(40, 40, 32, 32, 16, 16, 4, 4, 1, 1),
    ]
    assert len(engine.device.replayed) == 3 * engine.steps  # the model, and the sampler's stages
    assert {1, 11, 40} <= set(engine.device.replayed)


@pytest.mark.parametrize("ranks", [1, 2])
def test_padded_draws_take_every_option_as_the_cpu_does(llama, ranks):
    options = [
        {},
        {"top_p": 0.8},
        {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "logprobs": 1},
        {"logit_bias": {7: 100}, "stop_token_ids": [7], "min_tokens": 5},
        {"max_tokens": 30},
        {"allowed_token_ids": [*range(60, 99)]},
    ]
    outputs = []
    for device in (CpuDevice, PaddedDraws):
        engine = LocalEngine(llama, device, ranks, max_num_seqs=16)
        prompts = (oracle.random_prompt(3 + n) for n in range(len(options)))
        outputs.append(engine.run([engine.request(next(prompts), seed=1, **o) for o in options]))
    assert outputs[0] == outputs[1]
    assert engine.device.replayed


@given(st.integers(1, 4096), st.integers(1, 9000), st.data())
def test_a_bucket_holds_any_step_of_up_to_2048_tokens_with_little_padding(rows, budget, data):
    tokens = data.draw(st.integers(1, min(budget, 2048)))
    sequences = data.draw(st.integers(1, min(rows, tokens)))
    step = Bucket(tokens, sequences, decode_only=tokens == sequences)
    buckets = CudaDevice.buckets(None, wire.Capacity(rows=rows, step_tokens=budget))
    chosen = next(bucket for bucket in buckets if bucket.holds(step))
    assert chosen.decode_only == step.decode_only
    assert chosen.tokens - tokens < max(64, tokens / 4)
    assert all(b.tokens <= budget and b.sequences <= rows for b in buckets)


@pytest.mark.triton
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("bfloat16", 0.15), pytest.param("float16", 0.02, marks=pytest.mark.full)],
)
def test_the_triton_kernels_run_a_model_in_16_bits(tmp_path, dtype, tolerance):
    folder = save_llama(tmp_path, getattr(torch, dtype), spread=0.1, max_position_embeddings=32)
    engine = LocalEngine(folder, Interpreted, max_num_seqs=4, max_num_batched_tokens=16)
    prompts = [oracle.random_prompt(length) for length in (1, 5, 19)]
    wholes = engine.run([engine.request(prompt, max_tokens=3, **GREEDY) for prompt in prompts])
    for prompt, whole in zip(prompts, wholes, strict=True):
        output = list(whole.token_ids)
        expected = oracle.reference_logits(folder, prompt + output[:-1], keep=3).log_softmax(-1)
        oracle.assert_scores_match(whole.logprobs, output, expected, tolerance)


@pytest.mark.full
@pytest.mark.triton
def test_the_triton_kernels_run_a_retrained_adapter_in_16_bits(tmp_path):
    base, prompt = FAMILIES["gemma3"](tmp_path / "base", spread=0.1), oracle.random_prompt(4)
    saved = ["embed_tokens", "lm_head", "k_norm", "input_layernorm", "norm"]
    adapter = save_adapter(tmp_path / "a", base, target_modules=["q_proj"], modules_to_save=saved)
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 4}
    engine = LocalEngine(base, Interpreted, lora=[f"a={adapter}"], dtype="float16", **sizes)
    scores = engine.generate(prompt, model="a", max_tokens=1, prompt_logprobs=2).prompt_logprobs
    expected = oracle.reference_logits(adapter, prompt)[:-1].log_softmax(-1)
    oracle.assert_scores_match(scores, prompt[1:], expected, 0.03)


@pytest.mark.triton
@pytest.mark.parametrize(
    ("family", "ranks"), [("gpt2", 1), pytest.param("llama", 4, marks=pytest.mark.full)]
)
def test_a_server_on_the_triton_kernels_agrees_with_transformers(request, family, ranks):
    folder, prompt = request.getfixturevalue(family), oracle.random_prompt(18)
    with Server(folder, "--tp", ranks, "--kernels", "triton", "--shard-timeout", 100) as server:
        whole = join(server.client.generate(prompt, max_tokens=3, **GREEDY))
    oracle.assert_greedy_matches(folder, prompt, whole, tolerance=1e-3)


class Meta(Interpreted):
    """Its tensors have no data, so anything that would wait for a GPU raises."""

    place = torch.device("meta")

    def upload(self, *columns):
        with _disable_current_modes():
            return [tensor.to(self.place) for tensor in Device.upload(self, *columns)]

    def write(self, target, array):
        assert target.shape == array.shape


class OnlyOnDevice(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for tensor in tree_leaves((args, kwargs, result)):
            assert not isinstance(tensor, torch.Tensor) or tensor.is_meta, f"{op} meets the host"
        return result


@pytest.mark.triton
@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("llama", 1),
        ("gpt2", 2),
        ("gemma2", 2),
        ("opt, norms after", 1),
        ("qwen3 moe fp8, blocks", 2),
    ],
)
def test_no_step_waits_for_the_device_or_mixes_it_up_with_the_host(tmp_path, family, ranks):
    folder, lora = FAMILIES[family](tmp_path / "model"), []
    if family == "llama":
        targets = ["q_proj", "down_proj", "embed_tokens", "lm_head"]
        lora.append(f"a={save_adapter(tmp_path / 'a', folder, target_modules=targets)}")
    elif family == "gpt2":
        saved = {"target_modules": ["c_fc"], "modules_to_save": ["wte", "ln_1", "c_attn"]}
        saved["fan_in_fan_out"] = True
        lora.append(f"a={save_adapter(tmp_path / 'a', folder, **saved)}")
    with captured_launches() as launches:
        engine = LocalEngine(folder, Meta, lora=lora, tp=ranks, max_num_seqs=8)
        mixed, _, decode, _ = warm_up_steps(engine.runner.capacity, drafts=False)
        later = wire.Step(
            rows=[0, 1, 2],
            counts=[1, 1, 2],
            draws=[1, 1, 2],
            draft_token_ids=[5],
            new_pages=[0, 0, 1, 7],
            biases={1: wire.Bias(mask=bytes(42))},
        )
        for step in (mixed, decode, later):
            launches.clear()
            with OnlyOnDevice():
                launched = engine.runner.launch(step)
            assert launches
            assert len(launched.sampled.token_ids) >= len(step.rows)


@pytest.mark.triton
@pytest.mark.parametrize("method", ["draft_model", "eagle3", "mtp"])
def test_drafting_and_rolling_back_never_wait_for_the_device(tmp_path, llama, method):
    config = {"method": method, "model": llama}
    if method == "eagle3":
        taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
        config["model"] = eagle3(tmp_path, llama, "speculators", **taps)
    elif method == "mtp":
        config["model"], llama = None, with_mtp(tmp_path, "qwen3.5")
    with captured_launches() as launches:
        runner = LocalEngine(llama, Meta, speculative_config=config, tp=2, max_num_seqs=8).runner
        for step in warm_up_steps(runner.capacity, drafts=True):
            launches.clear()
            with OnlyOnDevice():
                runner.launch(step)
            assert launches
    assert step.drafting.depths == [1]


class FakeGpu:
    """The memory calls of torch.cuda, for an 80 GiB card."""

    def __init__(self, monkeypatch, taken_by_others=0):
        self.reserved = self.peak = 0
        calls = {
            "device_count": lambda: 2,
            "get_device_capability": lambda: (9, 0),
            "mem_get_info": lambda: (((80 - taken_by_others) << 30) - self.reserved, 80 << 30),
            "memory_reserved": lambda: self.reserved,
            "max_memory_reserved": lambda: self.peak,
        }
        silent = ("set_device", "Stream", "empty_cache", "reset_peak_memory_stats", "synchronize")
        for name, call in (calls | dict.fromkeys(silent, lambda *_: None)).items():
            monkeypatch.setattr(torch.cuda, name, call)


@pytest.mark.parametrize(("others", "room"), [(0, 40 - 16 - 3 - 1), (50, 30 - 16 - 3 - 1)])
def test_the_cache_gets_the_share_less_weights_and_the_measured_peak(monkeypatch, others, room):
    card = FakeGpu(monkeypatch, others)
    device = CudaDevice(ShardSettings(gpu=3, local_shards=4, gpu_memory_utilization=1))
    assert str(device.place) == "cuda:1"
    card.reserved = 16 << 30
    assert device.weight_room(1, card.reserved) == (room + 16 + 3) << 30
    lack = str(device.lacks_room("the weights", 60 << 30, 39 << 30))
    assert re.search(r"needs 60.00 GiB .* 21.00 GiB short; raise --tp, or --gpu-memory", lack)
    assert device.cache_room(lambda: setattr(card, "peak", 19 << 30)) == room << 30


@pytest.mark.parametrize(("tp", "shards", "warnings"), [(1, 2, 0), (1, 5, 1), (2, 4, 1), (4, 4, 0)])
def test_replicas_that_share_gpus_get_one_warning(monkeypatch, caplog, tp, shards, warnings):
    FakeGpu(monkeypatch)
    for index in range(shards):
        CudaDevice(ShardSettings(tp=tp, rank=index % tp, gpu=index, local_shards=shards))
    assert caplog.text.count(f"{shards} shards share 2 GPUs") == len(caplog.records) == warnings


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_the_device_flag_says_so():
    done = run("shard", "--device", "cuda", "--router", "ipc://@nowhere")
    assert (done.returncode, "--device is cuda, but torch" in done.stderr) == (2, True)


@pytest.mark.triton
def test_the_triton_kernels_bring_an_evicted_prefix_back_from_host_memory(tmp_path):
    folder = save_llama(tmp_path, hidden_size=16, num_attention_heads=2, num_key_value_heads=2)
    engine = LocalEngine(folder, kept=True, kernels="triton", kv_cache_tokens=32)
    prompt, other = oracle.random_prompt(17), oracle.random_prompt(18)
    first = engine.generate(prompt, max_tokens=1, **GREEDY)
    while step := engine.scheduler.plan():  # which writes the page through
        engine.scheduler.apply(engine.runner.launch(step.encode()).result())
    engine.generate(other, max_tokens=1, **GREEDY)
    cache, again = engine.scheduler.cache, Sequence(engine.request(prompt))
    assert (cache.cached_pages(again), cache.pool.find(cache._key(again, 0, 0))) == (1, None)
    for whole in (first, engine.generate(prompt, max_tokens=1, **GREEDY)):
        oracle.assert_greedy_matches(folder, prompt, whole, 1e-3)
