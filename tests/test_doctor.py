import json
import os
import subprocess
from dataclasses import replace

import pytest

from shardline.doctor import report
from shardline.doctor.facts import (
    Cache,
    Cuda,
    Facts,
    Failure,
    Gpu,
    Host,
    Limits,
    Peers,
    Room,
    Software,
    Torch,
)
from shardline.doctor.findings import judge
from tests.peers import fake_driver
from tests.rig.processes import PATIENCE, SHARDLINE, is_alive, run, wait_for

GIB = 1 << 30
CU12, CU13 = {"nvidia-nccl-cu12": "2.28.9"}, {"nvidia-nccl-cu13": "2.28.9"}
HEALTHY = Facts(
    software=Software({"shardline": "0.1.0"}, CU13),
    host=Host("Xeon", 16, 16, "madvise", 100 * GIB),
    torch=Torch("2.11.0", "13.0"),
    instruction_sets=["avx2", "portable"],
    gpus=[Gpu("H100", "81559 MiB", "9.0", "580.65")] * 2,
    cuda=Cuda(2, "2.28.9"),
    peers=[Peers(0, 1, True), Peers(1, 0, True)],
    dev_shm=Room(GIB, GIB - 4096),
    limits=Limits(65536, None, None),
    cache=Cache("~/hub", True, 100 * GIB),
)

TORCH_WITH_TWO_GPUS = """
from types import SimpleNamespace as Module
version = Module(__version__="2.11.0", cuda="13.0")
distributed = Module(is_nccl_available=lambda: True)
cuda = Module(
    is_available=lambda: True,
    init=lambda: print("noise", end="", flush=True),
    device_count=lambda: 2,
    nccl=Module(version=lambda: (2, 28, 9)),
    get_device_properties=lambda gpu: Module(uuid=f"GPU-{gpu}"),
)
"""
SMI_WITH_TWO_GPUS = r"""
if [ "$1" = topo ]; then
    printf '\t\033[4mGPU0\tGPU1\033[0m\nGPU0\t X \tNV18\nGPU1\tNV18\t X \n\nLegend:\n X = Self\n'
else
    for gpu in 0 1; do echo 'NVIDIA H100, 81559 MiB, 9.0, 580.65'; done
fi
"""


@pytest.fixture
def fake(tmp_path):
    """Makes an environment with the given torch and nvidia-smi."""

    def install(torch=TORCH_WITH_TWO_GPUS, smi=SMI_WITH_TWO_GPUS):
        (tmp_path / "torch.py").write_text(torch)
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}")
        (tmp_path / "nvidia-smi").chmod(0o755)
        paths = {"PYTHONPATH": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        return paths | fake_driver.environment(tmp_path, "one-way")

    return install


def test_a_working_install_passes():
    done = run("doctor", "--json", "--timeout", 100)
    answer = json.loads(done.stdout)
    assert (done.returncode, done.stderr, answer["ok"]) == (0, "", True)
    assert "portable" in answer["facts"]["instruction_sets"]
    assert answer["facts"]["memfd"] is answer["facts"]["abstract_sockets"] is True


def test_gpus_are_described_in_plain_text(fake):
    text = run("doctor", env=fake()).stdout
    assert "1: NVIDIA H100, 81559 MiB, compute 9.0, driver 580.65" in text
    for part in ("GPU1    NV18", "0 reaches 1", "1 reaches none", "2.28.9"):
        assert part in text
    assert "\x1b" not in text
    assert "noise" not in text


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("lossy", "data sent between them did not arrive"),
        ("pcie", "0 reaches 1 (NCCL only)"),
        ("crash", "warning: Checking peer access failed: OSError: the probe crashed"),
    ],
)
def test_peer_access_is_tried_rather_than_taken_on_trust(fake, fault, words):
    assert words in run("doctor", env=fake() | {"DRIVER_FAULT": fault}).stdout


def test_hung_probes_are_reported_and_ended_and_the_rest_prints(fake, tmp_path):
    env = fake("import time; time.sleep(600)", f"echo $$ > '{tmp_path}/pid'; exec sleep 600")
    done = run("doctor", "--timeout", 4, env=env)
    assert done.returncode == 1
    assert "problem: Importing torch failed: no answer in 4 s" in done.stdout
    assert "warning: nvidia-smi failed: no answer in 4 s" in done.stdout
    assert " free of " in done.stdout
    wait_for(lambda: not is_alive(int((tmp_path / "pid").read_text())), "nvidia-smi to end")


def test_crashes_are_reported_with_their_last_words(fake):
    torch = "import os; os.write(2, b'bad library\\n'); os.kill(os.getpid(), 9)"
    done = run("doctor", env=fake(torch, "echo 'Driver/library version mismatch'; exit 18"))
    assert (done.returncode, done.stderr) == (1, "")
    assert "Importing torch failed: crashed (Killed) bad library" in done.stdout
    assert "exit code 18: Driver/library version mismatch" in done.stdout
    assert "CPU kernels" not in done.stdout


def test_the_report_holds_no_secret_user_name_or_home(fake, tmp_path):
    home = tmp_path / "adalovelace"
    env = fake(f"raise ImportError('{home}/lib.so /scratch/adalovelace opensesame http://a:pw1@b')")
    env |= {"HOME": str(home), "HF_HUB_CACHE": f"{home}/hub", "HF_TOKEN": "opensesame"}
    text = run("doctor", "--json", env=env).stdout
    facts = json.loads(text)["facts"]
    assert (facts["hf_token_set"], facts["cache"]["folder"]) == (True, "~/hub")
    assert "ImportError: ~/lib.so" in text
    assert [word for word in ("adalovelace", "opensesame", "pw1") if word in text] == []


def test_a_tiny_dev_shm_is_named_with_the_need_and_the_remedy(fake):
    script = 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"'
    private = ["unshare", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run(["env", *private, "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not permitted")
    command = [*private, *SHARDLINE, "doctor"]
    done = subprocess.run(
        command, env=os.environ | fake(), capture_output=True, text=True, timeout=PATIENCE
    )
    for part in ("warning: /dev/shm has 1 MiB free of 1 MiB", "1 GiB", "--shm-size", "emptyDir"):
        assert part in done.stdout


@pytest.mark.parametrize(
    "changes",
    [{}, {"cuda": Cuda(1), "dev_shm": Room(0, 0), "limits": Limits(1024, None, 65536)}],
    ids=["two GPUs", "one GPU needs nothing of NCCL's"],
)
def test_a_healthy_machine_has_no_findings(changes):
    assert judge(replace(HEALTHY, **changes)) == []


@pytest.mark.parametrize(
    ("changes", "severity", "words"),
    [
        ({"instruction_sets": ["portable"]}, "warning", "portable"),
        ({"instruction_sets": Failure("ImportError")}, "problem", "CPU kernels"),
        ({"host": Host("Xeon", 16, 0.5, "always", 9 * GIB)}, "warning", "0.5 CPUs"),
        ({"host": Host("Xeon", 16, 16, "never", 9 * GIB)}, "warning", "huge pages"),
        ({"host": Host("Xeon", 16, 16, None, GIB)}, "warning", "1 GiB of memory"),
        ({"torch": Torch("2.11.0", None), "cuda": Cuda(0)}, "warning", "CPU build"),
        ({"cuda": Cuda(0, complaint="driver too old")}, "warning", "driver too old"),
        ({"peers": [Peers(0, 1, False), Peers(1, 0, False)]}, "warning", "GPUs 0-1:"),
        ({"peers": Failure("no answer", hung=True)}, "warning", "peer access"),
        ({"software": Software({}, CU12 | CU13)}, "problem", "both installed"),
        ({"software": Software({}, CU12 | CU13), "cuda": Cuda(1)}, "warning", "both installed"),
        ({"software": Software({}, CU12)}, "problem", "built for CUDA 13.0"),
        ({"dev_shm": Room(8 * GIB, 1 << 20)}, "warning", "1 MiB free of 8,192 MiB"),
        ({"abstract_sockets": Failure("PermissionError")}, "problem", "abstract socket"),
        ({"limits": Limits(256, None, None)}, "warning", "open files is 256"),
        ({"limits": Limits(None, 100, None)}, "warning", "processes is 100"),
        ({"limits": Limits(None, None, 65536)}, "warning", "64 KiB"),
        ({"cache": Cache("~/hub", False, 0)}, "warning", "not writable"),
        ({"cache": Cache("~/hub", True, GIB)}, "warning", "only 1 GiB"),
    ],
)
def test_each_fault_is_one_finding_with_a_remedy(changes, severity, words):
    facts = replace(HEALTHY, **changes)
    [finding] = judge(facts)
    assert finding.severity == severity
    assert words in finding.message
    assert f"remedy: {finding.remedy}" in report.as_text(facts, [finding])


@pytest.mark.parametrize("probe", sorted(vars(HEALTHY).keys() - {"hf_token_set"}))
def test_no_probe_fails_silently(probe):
    facts = replace(HEALTHY, **{probe: Failure("it broke")})
    assert "it broke" in report.as_text(facts, judge(facts))
