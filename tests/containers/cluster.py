"""Kubernetes' own control plane, in namespaces that have no route out and end with the test."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import psutil
import pytest
import trustme

from tests.deploy.rig import CHART, ROOT, RefusedError
from tests.rig.processes import wait_for

_PATH = os.pathsep.join([str(ROOT / ".venv-cluster/bin"), os.environ["PATH"], "/usr/sbin"])
_NAMESPACES = "--net", "--mount", "--uts", "--ipc", "--pid", "--cgroup"
# Process 1 reaps orphans. It ends when its input closes, and the kernel then kills all the rest.
_INIT = "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(); input()"


@dataclass(frozen=True)
class Family:
    name: str
    node: str
    services: str
    pods: str


IPV4 = Family("IPv4", "10.79.0.1", "10.80.0.0/24", "10.81.0.0/24")
IPV6 = Family("IPv6", "fd79::1", "fd80::/112", "fd81::/64")


def need(*programs):
    if missing := [name for name in programs if not shutil.which(name, path=_PATH)]:
        pytest.skip(f"needs {', '.join(missing)}: see docs/deploy.md")


def eventually(condition, what, timeout=120):
    return wait_for(condition, what, timeout, pause=0.5)


def name_of(manifest):
    return manifest["metadata"]["name"]


def is_ready(manifest):
    conditions = manifest["status"].get("conditions", ())
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


class Sandbox:
    """Its root file system is read-only but for `folder`. `launcher` prefixes every command."""

    def __init__(self, folder, stack, launcher=()):
        self.folder, self._daemons = folder, []
        self._env = {"PATH": _PATH, "HOME": str(folder), "TMPDIR": str(folder)}
        self._env["KUBECONFIG"] = str(folder / "kubeconfig")
        unshare = ["unshare", *_NAMESPACES, "--mount-proc", "--kill-child"]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [*launcher, *unshare, sys.executable, "-uc", _INIT]
        holder = subprocess.Popen(command, text=True, **pipes)
        stack.callback(lambda: [daemon.wait() for daemon in self._daemons])
        stack.callback(holder.communicate, "\n")
        if not holder.stdout.readline():
            pytest.skip(f"the kernel refuses namespaces: {holder.stderr.read()}")
        [init] = psutil.Process(holder.pid).children()
        self._enter = [*launcher, "nsenter", f"--target={init.pid}", *_NAMESPACES]
        self.sh(f"""
            mount --bind {folder} {folder}
            mount -o remount,bind,ro /
            mount -t tmpfs tmpfs /run
            mount --bind {self.write("resolv.conf", "nameserver 127.0.0.1")} /etc/resolv.conf
            ip link set lo up
        """)

    def run(self, *command, **options):
        command = [*self._enter, *map(str, command)]
        options = {"capture_output": True, "text": True, "timeout": 600} | options
        done = subprocess.run(command, env=self._env, **options)
        if done.returncode:
            raise RefusedError(done.stdout + done.stderr)
        return done.stdout

    def sh(self, script):
        return self.run("sh", "-ec", script)

    def start(self, program, *arguments):
        with (self.folder / f"{program}.log").open("w") as log:
            command = [*self._enter, program, *map(str, arguments)]
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._daemons.append(subprocess.Popen(command, env=self._env, **streams))

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path


class Cluster(Sandbox):
    """The first of `families` is its primary one. It has no nodes until some are added."""

    def start_control_plane(self, families):
        self.families, self.address = families, families[0].node
        self.sh("ip link add node type veth peer name spare; ip link set spare up")
        for family in families:
            self.sh(f"""
                ip address add {family.node} dev node {"nodad" * (family is IPV6)}
                ip link set node up
                ip route add {family.services} dev node
            """)
        config, keys = self._write_credentials(), self.folder / "server.pem"
        self.start("etcd", "--data-dir=/run/etcd", "--unsafe-no-fsync")
        self.start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={self.address}",
            f"--service-cluster-ip-range={','.join(each.services for each in families)}",
            f"--tls-cert-file={keys}",
            f"--tls-private-key-file={keys}",
            f"--token-auth-file={self.folder}/tokens.csv",
            "--authorization-mode=RBAC",
            "--kubelet-preferred-address-types=InternalIP",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={self.folder}/accounts.pem",
            f"--service-account-signing-key-file={self.folder}/accounts.pem",
        )
        eventually(lambda: self.accepts("get", "--raw=/readyz"), "the API server")
        alone = f"--kubeconfig={config}", "--leader-elect=false", "--secure-port=0"
        # A made-up node sends no heartbeats, for which its pods would be evicted.
        controllers = "--controllers=*,-node-lifecycle-controller"
        self.start("kube-controller-manager", *alone, controllers)
        self.start("kube-scheduler", *alone)

    def _write_credentials(self):
        authority, token = trustme.CA(), secrets.token_hex()
        issued = authority.issue_cert("127.0.0.1")
        issued.private_key_and_cert_chain_pem.write_to_path(self.folder / "server.pem")
        trustme.CA().private_key_pem.write_to_path(self.folder / "accounts.pem")
        trusted = self.write("ca.pem", authority.cert_pem.bytes().decode())
        self.write("tokens.csv", f"{token},admin,admin,system:masters\n")
        server = {"server": "https://127.0.0.1:6443", "certificate-authority": str(trusted)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path = self.write("kubeconfig", config)
        path.chmod(0o600)
        return path

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", *arguments, **options)

    def accepts(self, *arguments):
        try:
            self.kubectl(*arguments)
        except RefusedError:
            return False
        return True

    def get(self, *what):
        found = json.loads(self.kubectl("get", *what, "--output=json"))
        return found.get("items", found)

    def create(self, *manifests):
        listed = {"apiVersion": "v1", "kind": "List", "items": manifests}
        self.kubectl("create", "--filename=-", input=json.dumps(listed))

    def use_new_namespace(self):
        """One that admits only pods that meet the `restricted` Pod Security Standard."""
        name = f"test-{secrets.token_hex(3)}"
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        self.kubectl("config", "set-context", "--current", f"--namespace={name}")
        eventually(lambda: self.accepts("get", "serviceaccount/default"), "the controllers")
        return name

    def helm(self, *verb, values):
        """The release is `llm`, and `values` go over those for a cluster with no GPUs."""
        files = f"--values={CHART}/values-cpu.yaml", "--values=-"
        return self.run("helm", *verb, "llm", CHART, *files, input=json.dumps(values))

    def evict(self, pod):
        """Whether the budget allowed it."""
        name, namespace = name_of(pod), pod["metadata"]["namespace"]
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{namespace}/pods/{name}/eviction"
        try:
            self.kubectl("create", f"--raw={path}", "--filename=-", input=json.dumps(body))
        except RefusedError as refusal:
            if "would violate the pod's disruption budget" not in str(refusal):
                raise
            return False
        return True


@contextmanager
def control_plane(folder, families, launcher=()):
    need("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl")
    need("helm", "ip")
    if os.geteuid():
        pytest.skip("needs root, to make namespaces")
    with ExitStack() as stack:
        cluster = Cluster(folder, stack, launcher)
        cluster.start_control_plane(families)
        yield cluster
