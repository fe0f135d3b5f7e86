"""Builds deploy/Dockerfile with no image registry, on a base that is made of Debian's packages.

The mirror, the indexes and the certificates are those that apt and pip have on this machine.
`python -m tests.containers.images` builds it and shows the progress.
"""

import ast
import fcntl
import functools
import os
import platform
import re
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
IMAGE = "localhost/shardline:test"
_DEBIAN, _BASE = "localhost/shardline-debian:test", "localhost/shardline-base:test"
# Not crun, which refuses a machine that has both versions of cgroups. Nothing needs systemd.
PODMAN = ["podman", "--runtime=runc", "--cgroup-manager=cgroupfs", "--events-backend=file"]
_PACKAGES = "ca-certificates,passwd,python3-dev,python3-venv"
_APT_SETTINGS = re.compile(r"Acquire::(Check-Date|Check-Valid-Until|Retries|https?::\S+) ")


@functools.cache
def cpu_image():
    """Its name in podman's default storage, once it is up to date with the checkout.

    With REUSE_IMAGE=1 an older one will do. The test is skipped if none can be built here.
    """
    need("podman", "runc", "unshare")
    if os.geteuid():
        pytest.skip("needs root, to run containers as user 10001 in networks of their own")
    probe = "unshare --net --mount --pid --ipc --uts --fork --mount-proc true"
    if refusal := subprocess.run(probe.split(), capture_output=True, text=True).stderr:
        pytest.skip(f"the kernel forbids a container's namespaces: {refusal.strip()}")
    if os.environ.get("REUSE_IMAGE") and _exists(IMAGE):
        return IMAGE
    with Path(__file__).open() as lock, tempfile.TemporaryDirectory() as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)  # A second run waits, and then finds the layers cached.
        _build(Path(scratch))
    return IMAGE


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}; see docs/containers.md")


def storage():
    """The driver and the folder of the storage that holds the image."""
    layout = "--format={{.Store.GraphDriverName}} {{.Store.GraphRoot}}"
    return _output(*PODMAN, "info", layout).split(" ", 1)


def ulimits():
    """This process's own. Podman's defaults are higher, and not every root may raise a limit."""
    kinds = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    most = {name: resource.getrlimit(kind)[1] for name, kind in kinds.items()}
    # Podman lowers its own limit to this as it starts.
    pids = int(Path("/proc/sys/kernel/pid_max").read_text())
    most["nproc"] = pids if most["nproc"] == resource.RLIM_INFINITY else min(most["nproc"], pids)
    return [f"{name}={limit}:{limit}" for name, limit in most.items()]


def _build(scratch):
    pip = _pip_settings()
    lines = [f"{name} = {' '.join(value.split())}" for name, value in pip.items()]
    (config := scratch / "pip.conf").write_text("\n".join(["[global]", *lines, ""]))
    paths = _paths_in(pip)
    build = [*PODMAN, "build", "--layers", "--pull-never", "--network=host"]
    build += [f"--ulimit={limit}" for limit in ulimits()]
    # Mounted, so that none of it stays in the image.
    build += [f"--volume={config}:/etc/pip.conf:ro", *(f"--volume={p}:{p}:ro" for p in paths)]
    if not _exists(_BASE):
        if not _exists(_DEBIAN):
            _bootstrap(scratch / "debian.tar")
        here = Path(__file__).parent
        flags = f"--file={here}/base.Dockerfile", f"--build-arg=DEBIAN={_DEBIAN}"
        subprocess.run([*build, *flags, f"--tag={_BASE}", here], check=True)

    build += [f"--file={ROOT}/deploy/Dockerfile", "--target=cpu", f"--build-arg=BASE={_BASE}"]
    if "TORCH_INDEX" in os.environ:
        build.append(f"--build-arg=TORCH_INDEX={os.environ['TORCH_INDEX']}")
    elif any(wheel for path in paths for wheel in path.glob("torch-*+cpu-*.whl")):
        build.append("--build-arg=TORCH_INDEX=")  # pip finds a CPU build without PyTorch's index.
    subprocess.run([*build, f"--tag={IMAGE}", ROOT], check=True)


def _bootstrap(archive):
    need("mmdebstrap", "apt-get")
    suite = platform.freedesktop_os_release().get("VERSION_CODENAME")
    wanted = "--format=$(REPO_URI)", "Origin: Debian", f"Codename: {suite}"
    if not (mirrors := _output("apt-get", "indextargets", *wanted).split()):
        pytest.skip("apt knows no mirror of Debian; on Debian, run `apt-get update`")
    settings = filter(_APT_SETTINGS.match, _output("apt-config", "dump").splitlines())
    flags = ["--variant=apt", f"--include={_PACKAGES}", *(f"--aptopt={each}" for each in settings)]
    subprocess.run(["mmdebstrap", *flags, suite, archive, mirrors[0]], check=True)
    subprocess.run([*PODMAN, "import", archive, _DEBIAN], check=True)


def _pip_settings():
    """What `pip install` would go by here. Variables outrank files, and `install` `global`."""
    listed = _output(sys.executable, "-m", "pip", "config", "list")
    return {
        name: ast.literal_eval(value)
        for section in ("global", "install", ":env:")
        for name, value in re.findall(rf"^{section}\.([\w-]+)=(.*)", listed, re.MULTILINE)
        if name.endswith(("index-url", "no-index", "find-links", "cert", "proxy", "trusted-host"))
    }


def _paths_in(settings):
    paths = set()
    for name, value in settings.items():
        for word in value.split():
            path = Path(word.removeprefix("file://"))
            if path.is_absolute() and path.exists():
                # An index's pages link to files that lie beside it.
                paths.add(path.parent if name.endswith("index-url") else path)
    return sorted(paths)


def _exists(image):
    return subprocess.run([*PODMAN, "image", "exists", image]).returncode == 0


def _output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


if __name__ == "__main__":
    print(cpu_image())
