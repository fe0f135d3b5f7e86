"""One real node: a kubelet, containerd, kube-proxy and CoreDNS, inside a cluster's namespaces."""

import hashlib
import io
import json
import os
import platform
import resource
import secrets
import shutil
import subprocess
import tarfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.containers.cluster import IPV6, control_plane, eventually, is_ready, need
from tests.deploy.rig import RefusedError

PAUSE = "localhost/pause:test"
_PLUGINS = Path("/usr/lib/cni")
_SOCKET = "/run/containerd/containerd.sock"
_PAUSE_SOURCE = """
#include <signal.h>
#include <unistd.h>
int main(void) { signal(SIGTERM, _exit); for (;;) pause(); }
"""
# A kubelet sets these for the whole machine unless it finds them so. It is shown private copies.
_KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


@contextmanager
def cluster_with_node(folder, families):
    need("kubelet", "kube-proxy", "coredns", "containerd", "ctr", "runc", "iptables", "gcc")
    need(str(_PLUGINS / "ptp"))
    with _own_cgroups() as cgroups, ExitStack() as stack:
        stack.callback(shutil.rmtree, folder / "containerd", ignore_errors=True)  # gigabytes
        joins = "".join(f"echo $$ > {path}/cgroup.procs; " for path in cgroups.values())
        launcher = "sh", "-ec", joins + 'exec "$@"', "sh"
        with control_plane(folder, families, launcher) as cluster:
            try:
                _confine(cluster, cgroups)
            except RefusedError as refusal:
                pytest.skip(f"the kernel refuses a node's mounts: {refusal}")
            _start_containerd(cluster)
            _start_kubelet(cluster)
            _start_services(cluster)
            yield cluster


def import_image(cluster, **source):
    """From an archive on its standard input."""
    cluster.run("ctr", "--namespace=k8s.io", "images", "import", "-", **source)


@contextmanager
def _own_cgroups():
    """A new one below this process's in each hierarchy. The node sees them as the roots."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    ours = {controllers: path for _, controllers, path in lines}
    if "memory" not in ours:
        pytest.skip("needs cgroup v1: in v2 a cgroup with processes cannot pass controllers on")
    name, made = f"shardline-{secrets.token_hex(4)}", {}
    with ExitStack() as stack:
        for controllers, path in ours.items():
            root = _mount_point(controllers)
            if not root.exists():
                continue
            folder = made[controllers] = root / path.lstrip("/") / name
            try:
                folder.mkdir()
            except OSError as error:
                pytest.skip(f"the kernel refuses a cgroup: {error}")
            stack.callback(_remove_cgroup, folder)
            if controllers == "cpuset":
                for file in "cpuset.cpus", "cpuset.mems":
                    (folder / file).write_text((folder.parent / file).read_text())
        yield made


def _mount_point(controllers):
    return Path("/sys/fs/cgroup", controllers.removeprefix("name=") or "unified")


def _remove_cgroup(folder):
    for each, _, _ in os.walk(folder, topdown=False):
        Path(each).rmdir()


def _confine(cluster, cgroups):
    """Leaves the node its own folders, cgroups and network settings. The rest is read-only."""
    cluster.sh("""
        umount --recursive /sys
        mount -t sysfs -o ro sysfs /sys
        mount -t tmpfs tmpfs /sys/fs/cgroup
        mount -t tmpfs tmpfs /var/lib
        mount -t tmpfs tmpfs /var/log
        mount --bind /proc/sys /proc/sys
        mount --bind /proc/sys/net /proc/sys/net
        mount -o remount,bind,ro /proc/sys
        hostname node
    """)
    if Path("/sys/class/dmi").exists():  # by which it would know a cloud, and ask for its metadata
        cluster.sh("mount -t tmpfs tmpfs /sys/class/dmi")
    for controllers in cgroups:
        kind = f"cgroup -o {controllers}" if controllers else "cgroup2"
        cluster.sh(f"mount --mkdir -t {kind} cgroup {_mount_point(controllers)}")
    for name, value in _KERNEL_SETTINGS.items():
        copy = cluster.write(f"sysctl/{Path(name).name}", f"{value}\n")
        cluster.sh(f"mount --bind {copy} /proc/sys/{name}")
    cluster.sh("mount --make-rshared /")  # They were private, so this links them to no others.


def _start_containerd(cluster):
    addresses = {
        "type": "host-local",
        "ranges": [[{"subnet": family.pods}] for family in cluster.families],
        "routes": [{"dst": "::/0" if each is IPV6 else "0.0.0.0/0"} for each in cluster.families],
    }
    plugins = [{"type": "ptp", "ipam": addresses}]
    cluster.write("cni/pods.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": plugins})
    config = f"""
        version = 2
        root = "{cluster.folder}/containerd"
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        cni = {{bin_dir = "{_PLUGINS}", conf_dir = "{cluster.folder}/cni"}}
    """
    cluster.start("containerd", f"--config={cluster.write('containerd.toml', config)}")
    cluster.run("ctr", "--connect-timeout=60s", "version")
    with _pause_image(cluster.folder).open() as archive:
        import_image(cluster, stdin=archive)


def _pause_image(folder):
    program, path = folder / "pause", folder / "pause.tar"
    command = ["gcc", "-static", "-xc", "-", "-o", program]
    subprocess.run(command, input=_PAUSE_SOURCE, text=True, check=True)
    layer = _tar({"pause": program.read_bytes()})
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {"Entrypoint": ["/pause"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [PAUSE], "Layers": ["layer.tar"]}]
    texts = {"config.json": json.dumps(config), "manifest.json": json.dumps(manifest)}
    path.write_bytes(_tar({"layer.tar": layer} | {n: text.encode() for n, text in texts.items()}))
    return path


def _tar(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), 0o755
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def _start_kubelet(cluster):
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{_SOCKET}",
        "address": "::",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [cluster.address],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "volumePluginDir": "/run/volume-plugins",
        "protectKernelDefaults": True,
        "oomScoreAdj": 0,
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "failSwapOn": False,
        "failCgroupV1": False,
        # The machine's disk may be fuller than a node's should be.
        "evictionHard": {"memory.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
    }
    cluster.start(
        "kubelet",
        f"--config={cluster.write('kubelet.json', config)}",
        f"--kubeconfig={cluster.folder}/kubeconfig",
        f"--root-dir={cluster.folder}/kubelet",
        f"--node-ip={','.join(family.node for family in cluster.families)}",
    )
    eventually(lambda: any(map(is_ready, cluster.get("nodes"))), "the kubelet")
    cluster.kubectl("taint", "nodes", "--all", "node.kubernetes.io/not-ready-")


def _start_services(cluster):
    kubeconfig = f"{cluster.folder}/kubeconfig"
    cluster.start(
        "kube-proxy",
        f"--kubeconfig={kubeconfig}",
        # With zeros it leaves connection tracking alone, whose size is the whole machine's.
        "--conntrack-max-per-core=0",
        "--conntrack-tcp-timeout-established=0",
        "--conntrack-tcp-timeout-close-wait=0",
        "--oom-score-adj=0",
    )
    zones = f". {{\n kubernetes cluster.local {{\n kubeconfig {kubeconfig}\n }}\n}}\n"
    cluster.start("coredns", "-conf", cluster.write("Corefile", zones))
