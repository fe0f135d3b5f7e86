"""Adapters that come and go, and reloads, on real servers and across kills."""

import json
import math
import os
import shutil
import signal
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc import StatusCode

from shardline.errors import RequestError
from tests.rig.checkpoints import edit_config, edit_weights, save_llama
from tests.rig.families import FAMILIES, save_adapter
from tests.rig.faults import FaultyServer, outcome
from tests.rig.heads import with_mtp
from tests.rig.local import LocalEngine
from tests.rig.oracle import random_prompt
from tests.rig.processes import Server, run, wait_for

FULL, ALLOWED = pytest.mark.full, "--allow-runtime-updates"
PROMPT, STEADY = random_prompt(40), {"seed": 1, "max_tokens": 24, "ignore_eos": True, "logprobs": 1}


def answer(server, **options):
    whole = outcome(server.client.generate(PROMPT, **STEADY | options))
    return whole.token_ids, whole.logprobs


def expected(folder, ranks=1, lora=(), **options):
    whole = LocalEngine(folder, ranks=ranks, lora=lora).generate(PROMPT, **STEADY | options)
    return whole.token_ids, whole.logprobs


def refusal(server, path, body):
    with pytest.raises(urllib.error.HTTPError) as failure:
        server.http(path, body)
    return failure.value.code, failure.value.read().decode()


def kill_router(server):
    before = server.client.status().router_pid
    os.kill(before, signal.SIGKILL)
    wait_for(lambda: server.client.status().router_pid != before, "another router")


@pytest.fixture(scope="module")
def adapters(llama, tmp_path_factory):
    shapes = [(4, "all-linear"), (8, ["v_proj", "down_proj"]), (2, ["q_proj", "k_proj"])]
    return {
        f"a{seed}": save_adapter(tmp_path_factory.mktemp("a"), llama, seed, r=r, target_modules=to)
        for seed, (r, to) in enumerate(shapes)
    }


@pytest.fixture(scope="module")
def slots(llama, adapters):
    flags = ALLOWED, "--max-loras", 2, "--max-lora-rank", 8, "--lora", f"fixed={adapters['a1']}"
    with FaultyServer(llama, "--tp", 2, "--served-model-name", "base", *flags) as server:
        yield server
        assert "Traceback" not in server.output


def test_more_adapters_than_slots_serve_at_once_as_if_given_at_the_start(slots, llama, adapters):
    lora = [f"{name}={path}" for name, path in adapters.items()]
    wanted = {name: expected(llama, 2, lora, model=name) for name in [*adapters, ""]}
    for name, path in adapters.items():
        said = slots.http("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path)})
        assert said == f"Success: LoRA adapter '{name}' added successfully."
    assert '"id":"a2"' in slots.http("/v1/models")
    wanted["fixed"], names = wanted["a1"], [*wanted, "fixed"] * 4
    with ThreadPoolExecutor(len(names)) as pool:
        fault = slots.arm(50, 1)
        assert [*pool.map(lambda n: answer(slots, model=n), names)] == [*map(wanted.get, names)]
        assert not fault.exists()

    stream = slots.client.generate(PROMPT, model="a0", **STEADY | {"max_tokens": 400})
    first = next(stream)
    for name in adapters:
        slots.http("/v1/unload_lora_adapter", {"lora_name": name})
    assert outcome([first, *stream]).token_ids[:24] == wanted["a0"][0]
    with pytest.raises(RequestError, match="'a0' is not served here"):
        answer(slots, model="a0")


def test_a_name_that_is_loaded_again_shares_no_cache_with_its_last_adapter(slots, adapters):
    outputs = []
    for name in "a0", "a1":
        slots.client.load_lora_adapter("daily", str(adapters[name]), replace=True)
        outputs.append(answer(slots, model="daily"))
    assert outputs[0] != outputs[1] == answer(slots, model="fixed")


def test_a_replacement_gets_an_adapter_whose_folder_has_gone(slots, adapters, tmp_path):
    shutil.copytree(adapters["a1"], tmp_path / "a")
    for _ in range(2):  # so that both slots have its file
        slots.client.load_lora_adapter("brief", str(tmp_path / "a"), replace=True)
    shutil.rmtree(tmp_path / "a")
    fault = slots.arm(45, 0)
    assert answer(slots, model="brief") == answer(slots, model="fixed")
    assert not fault.exists()


def test_an_adapter_that_cannot_be_loaded_is_refused_by_name(slots, llama, adapters, tmp_path):
    wide = save_adapter(tmp_path / "wide", llama, r=9)
    ends = save_adapter(tmp_path / "ends", llama, target_modules=["lm_head"])
    other = save_adapter(tmp_path / "other", save_llama(tmp_path / "narrow", hidden_size=36))
    cut, odd = (shutil.copytree(adapters["a0"], tmp_path / name) for name in ("cut", "odd"))
    (cut / "adapter_model.safetensors").write_bytes(b"1234")
    config = odd / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"r": math.nan}))
    before = answer(slots, model="fixed")
    for name, path, fault in [
        ("x", wide, "has rank 9; the limit is 8 (--max-lora-rank)"),
        ("x", ends, "so it can only be loaded with --lora"),
        ("x", other, "the config calls for"),
        ("x", cut, "truncated or damaged"),
        ("x", odd, "has r nan; it must be a positive number"),
        ("x", "~no such user/x", "cannot look for"),
        ("x", "x" * 300, "cannot look for"),
        ("x", llama, "is not a PEFT adapter"),
        ("base", wide, "is the name of the base model"),
        ("fixed", wide, "is already loaded"),
        ("a\nb", wide, "all printable"),
    ]:
        body = {"lora_name": name, "lora_path": str(path)}
        status, said = refusal(slots, "/v1/load_lora_adapter", body)
        assert (status, fault in said) == (400, True), said
    assert refusal(slots, "/v1/unload_lora_adapter", {"lora_name": "x"})[0] == 404
    assert answer(slots, model="fixed") == before


def test_updates_need_the_flag(server, llama):
    status, said = refusal(server, "/v1/unload_lora_adapter", {"lora_name": "x"})
    assert (status, ALLOWED in said) == (403, True)
    with pytest.raises(RequestError, match=ALLOWED) as failure:
        server.client.reload(str(llama))
    assert failure.value.code() == StatusCode.PERMISSION_DENIED


@FULL
@pytest.mark.parametrize("kind", ["stages", "int8", "deepseek", "mtp", "transformers"])
def test_slots_work_with_other_features(tmp_path, kind):
    save = {"deepseek": FAMILIES["deepseek"], "mtp": lambda f: with_mtp(f, "glm4 moe")}
    folder = save.get(kind, save_llama)(tmp_path / "model")
    adapter = save_adapter(tmp_path / "lora", folder, target_modules=["o_proj"])
    flags = {
        "stages": ("-pp", 2),
        "int8": ("--quantization", "int8"),
        "mtp": ("--speculative-config", '{"method": "mtp"}'),
        "transformers": ("--model-impl", "transformers"),
    }
    fixed = save_adapter(
        tmp_path / "all", folder, target_modules=["kv_b_proj" if kind == "deepseek" else "q_proj"]
    )
    lora = "--lora", f"fixed={adapter}", "--lora", f"other={fixed}"
    with Server(
        folder, ALLOWED, *lora, *flags.get(kind, ()), cold=kind == "transformers"
    ) as server:
        server.client.load_lora_adapter("live", str(adapter))
        assert answer(server) != answer(server, model="live") == answer(server, model="fixed")


@pytest.fixture(scope="module")
def retrained(llama, tmp_path_factory):
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("retrained") / "model")
    edit_weights(folder, lambda t: t["model.layers.0.self_attn.k_proj.weight"].neg_())
    return folder


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        (("--replicas", 2), 1),
        pytest.param(("--tp", 2, "--recovery-timeout", 2), 2, marks=FULL),
        pytest.param(("-pp", 2, "--speculative-config", '{"method": "ngram"}'), 1, marks=FULL),
    ],
    ids=str,
)
def test_a_reload_refuses_nothing_and_no_stream_mixes_weights(llama, retrained, flags, ranks):
    long = {"max_tokens": 300}
    old, new = (expected(each, ranks, **long) for each in (llama, retrained))
    with FaultyServer(llama, ALLOWED, *flags) as server, ThreadPoolExecutor(4) as pool:

        def keep_asking():
            answers = []
            while not reloading.done():
                assert server.http("/health") == "ok\n"
                answers.append(answer(server, **long))
            return answers

        first = next(stream := server.client.generate(PROMPT, **STEADY | long))
        reloading = pool.submit(run, "reload", retrained, "--address", server.address)
        answers = [
            each for f in [pool.submit(keep_asking) for _ in range(3)] for each in f.result()
        ]
        assert (reloading.result().returncode, reloading.result().stderr) == (0, "")
        assert outcome([first, *stream]).token_ids == old[0]
        assert all(each in (old, new) for each in answers)
        assert old != new == answer(server, **long)
        assert {group.weights.source for group in server.groups().values()} == {str(retrained)}
        fault = server.arm(100, 0)
        assert (answer(server, **long), fault.exists()) == (new, False)
        assert "Traceback" not in server.output


def test_a_checkpoint_that_cannot_be_loaded_leaves_the_old_one_serving(llama, retrained, tmp_path):
    def copy(name):
        return shutil.copytree(retrained, tmp_path / name)

    edit_config(deeper := copy("deeper"), num_hidden_layers=3)
    (retokenized := copy("retokenized")).joinpath("chat_template.jinja").write_text("{{ 1 }}")
    os.truncate((cut := copy("cut")) / "model.safetensors", 9000)
    edit_weights(lacking := copy("lacking"), lambda t: t.pop("model.norm.weight"))
    served = shutil.copytree(llama, tmp_path / "served")
    with FaultyServer(served, ALLOWED, "--tp", 2) as server:
        before = answer(server), server.groups()["g0"].weights
        (served / "model.safetensors").unlink()  # It goes back to the files that it holds.
        for folder, fault in [
            (tmp_path / "no such" / "folder", "neither a folder nor a model"),
            (deeper, "has num_hidden_layers 3, and the model that is served has 2"),
            (retokenized, "another chat template"),
            (cut, "truncated or damaged"),
            (lacking, "has no tensor norm.weight"),
            (retrained, "disconnected"),
        ]:
            if folder == retrained:
                server.arm("load", 1)
            with pytest.raises(RequestError, match=f"old weights are still served: .*{fault}"):
                server.client.reload(str(folder))
            assert (answer(server), server.groups()["g0"].weights) == before
        server.client.reload(str(retrained))
        assert answer(server) != before[0]


@FULL
def test_groups_that_had_moved_go_back_when_a_later_one_cannot(llama, retrained):
    with FaultyServer(llama, ALLOWED, "--replicas", 2) as server, ThreadPoolExecutor(1) as pool:
        before, later = answer(server), [*server.groups()][-1]
        slow = server.arm("load", 0, "always dawdle")
        reloading = pool.submit(server.client.reload, str(retrained))
        wait_for(lambda: server.output.count(" is loading ") == 2, "the second group's turn")
        later = next(g for g in server.groups().values() if g.shards[0].phase != "serving")
        os.kill(later.shards[0].pid, signal.SIGKILL)
        slow.unlink()
        with pytest.raises(RequestError, match=f"still served: in group {later.name}"):
            reloading.result()
        assert {group.weights.source for group in server.groups().values()} == {str(llama)}
        assert answer(server) == before


@FULL
def test_weights_that_were_replaced_at_the_same_path_are_reloaded(llama, retrained, tmp_path):
    served = shutil.copytree(llama, tmp_path / "served")
    with Server(served, ALLOWED) as server:
        epoch = server.groups()["g0"].epoch
        assert server.client.reload(str(served)) == server.groups()["g0"].weights
        assert server.groups()["g0"].epoch == epoch
        shutil.copy(retrained / "model.safetensors", tmp_path)
        (tmp_path / "model.safetensors").replace(served / "model.safetensors")
        server.client.reload(str(served))
        assert answer(server) == expected(retrained)


@FULL
def test_a_reload_keeps_the_adapters_that_were_served(llama, retrained, adapters, tmp_path):
    folder = shutil.copytree(adapters["a1"], tmp_path / "a")
    with Server(llama, ALLOWED, "--lora", f"a={folder}") as server:
        shutil.rmtree(folder)
        shutil.copytree(adapters["a0"], folder)
        server.client.reload(str(retrained))
        wanted = expected(retrained, lora=[f"a={adapters['a1']}"], model="a")
        assert answer(server, model="a") == wanted


@FULL
def test_a_router_that_dies_while_a_group_loads_leaves_it_serving(llama, retrained):
    with FaultyServer(llama, ALLOWED) as server, ThreadPoolExecutor(1) as pool:
        before, slow = answer(server), server.arm("load", 0, "until disarmed")
        reloading = pool.submit(server.client.reload, str(retrained))
        server.expect("loading the partition")
        kill_router(server)
        wait_for(server.groups, "the shard to find the new router")
        slow.unlink()
        failed = reloading.exception()  # The client asks the new router too.
        server.wait_until_ready()
        assert answer(server) == (before if failed else expected(retrained))


@FULL
def test_a_restarted_router_keeps_the_updates(llama, retrained, adapters, tmp_path):
    gone = shutil.copytree(adapters["a1"], tmp_path / "gone")
    with Server(llama, ALLOWED, "--lora", f"gone={gone}") as server:
        server.client.load_lora_adapter("live", str(adapters["a0"]))
        server.client.unload_lora_adapter("gone")
        shutil.rmtree(gone)
        server.client.reload(str(retrained))
        before, pid = answer(server, model="live"), server.groups()["g0"].shards[0].pid
        assert before == expected(retrained, lora=[f"live={adapters['a0']}"], model="live")
        kill_router(server)
        assert answer(server, model="live") == before
        status = server.client.status()
        assert (status.model, [*status.adapter_revisions]) == (str(llama), ["live"])
        assert status.groups[0].shards[0].pid == pid
