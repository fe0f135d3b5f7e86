"""As much of torch's CUDA side as the collectives use, on the CPU. Gloo stands in for NCCL."""

import ast
import inspect
import os
import threading
from concurrent import futures
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import distributed
from torch._C._distributed_c10d import ErrorType

from shardline_shard.collectives.rendezvous import background


def install(gpu, gpus):
    """Autospecs, so that a call that the real function would refuse fails here too."""

    def properties(index):
        return SimpleNamespace(uuid=f"GPU-{index}", multi_processor_count=2 + gpu)

    def fake(name, **behaviour):
        setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name), **behaviour))

    fake("current_device", return_value=gpu)
    fake("device_count", return_value=gpus)
    fake("get_device_properties", side_effect=properties)
    fake("stream", return_value=nullcontext())
    fake("synchronize")
    torch.cuda.device = lambda device: nullcontext()
    torch.cuda.Stream = lambda device: SimpleNamespace(synchronize=lambda: None)
    torch.cuda.Event = lambda: SimpleNamespace(record=lambda: None, query=lambda: True)
    distributed.ProcessGroupNCCL = ProcessGroupNCCL


class ProcessGroupNCCL:
    """A call whose peer has gone blocks until the abort, as its kernel would."""

    made = 0

    class Options:
        __slots__ = ("config",)

        def __init__(self):
            self.config = SimpleNamespace(blocking=None)

    def __init__(self, store, rank, size, options):
        assert vars(options.config) == {"blocking": 0}
        assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
        ProcessGroupNCCL.made += 1
        self._gloo, self._arguments = None, (store, rank, size, timedelta(seconds=200))
        self._aborted = threading.Event()

    def allreduce(self, tensors, options):
        assert not options.asyncOp
        self._run(lambda gloo: gloo.allreduce(tensors, options))

    def _allgather_base(self, out, x, options):
        assert not options.asyncOp
        self._run(lambda gloo: gloo._allgather_base(out, x, options))

    def get_error(self):
        return ErrorType.SUCCESS

    def abort(self):
        self._aborted.set()

    def _run(self, call):
        def run():
            self._gloo = self._gloo or distributed.ProcessGroupGloo(*self._arguments)
            call(self._gloo).wait()

        job = background.start(run)
        while not (futures.wait([job], 0.01).done and job.exception() is None):
            if self._aborted.wait(0.01):
                raise distributed.DistBackendError("NCCL communicator was aborted")


def methods_unknown_to_torch():
    """The fake's methods that neither torch's stubs nor its `Backend` have."""
    stubs = ast.parse(
        Path(torch.__file__).with_name("_C").joinpath("_distributed_c10d.pyi").read_text()
    )
    known = set(dir(torch._C._distributed_c10d.Backend)) | {
        getattr(member, "name", None)
        for node in stubs.body
        if getattr(node, "name", None) in ("Backend", "ProcessGroupNCCL")
        for member in node.body
    }
    return dict(inspect.getmembers(ProcessGroupNCCL, inspect.isfunction)).keys() - known - {"_run"}
