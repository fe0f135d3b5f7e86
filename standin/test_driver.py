"""The stand-in itself: it counts what torch launches, and refuses what CUDA refuses."""

import ctypes
from contextlib import contextmanager
from ctypes import byref, c_float, c_size_t, c_void_p

import pytest
import torch
import triton
import triton.language as tl
from cuda.bindings.runtime import cudaError_t as Error
from cuda.bindings.runtime import cudaStreamCaptureMode as Mode

from standin.ledger import Counts, counting, last_launches

cuda = ctypes.CDLL(None)  # Directly, since torch does not recover from a failed capture.


@triton.jit
def _clear(x):
    tl.store(x, 0.0)


def made(create, *arguments):
    handle = c_void_p()
    assert create(byref(handle), *arguments) == 0
    return handle


def new_stream():
    return made(cuda.cudaStreamCreateWithPriority, 1, 0)


def recorded(stream):
    event = made(cuda.cudaEventCreate)
    assert cuda.cudaEventRecord(event, stream) == 0
    return event


@contextmanager
def capture(ends_with):
    stream = new_stream()
    assert cuda.cudaStreamBeginCapture(stream, Mode.cudaStreamCaptureModeThreadLocal.value) == 0
    try:
        yield stream
    finally:
        ending = cuda.cudaStreamEndCapture(stream, byref(c_void_p()))
        cuda.cudaGetLastError()
    assert Error(ending) == ends_with


def test_each_kind_of_launch_is_counted():
    x, host = torch.empty(8, 8, device="cuda"), torch.empty(8, 8, pin_memory=True)
    _clear[1,](x)
    with counting() as counts:
        x.copy_(host, non_blocking=True)
        y = (x @ x).exp()
        _clear[1,](y)
        host.copy_(y, non_blocking=True)
        cuda.cudaMemsetAsync(c_void_p(y.data_ptr()), 0, c_size_t(8), None)
    assert counts == Counts(kernels=3, copies=2, memsets=1)
    upload, matmul, exp, *rest = last_launches(6)
    assert [upload, matmul, *rest] == ["upload", "cuBLAS matmul", "_clear", "download", "memset"]
    assert "exp_kernel" in exp


def test_what_a_graph_holds_is_counted_apart():
    x, graph = torch.empty(8, device="cuda"), torch.cuda.CUDAGraph()
    with counting() as recording, torch.cuda.graph(graph):
        (x + 1).clone()
    with counting() as replaying:
        graph.replay()
    assert (recording.captures, recording.captured) == (1, 2)
    assert replaying == Counts(graphs=1)


def test_a_graph_may_not_outlive_its_input():
    x, graph = torch.empty(32 << 20, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _clear[1,](x)
    graph.replay()
    del x
    torch.cuda.empty_cache()
    with pytest.raises(torch.AcceleratorError, match="illegal memory access"):
        graph.replay()


def test_reading_a_tensor_waits_and_gives_zeros():
    x = torch.ones(2, device="cuda")
    with counting() as counts:
        assert x.tolist() == [0, 0]
    assert counts.waits


def test_memory_runs_out():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(80 << 30, dtype=torch.uint8, device="cuda")


def test_triton_is_refused_host_memory_and_too_tall_a_grid():
    with pytest.raises(ValueError, match="cpu tensor"):
        _clear[1,](torch.empty(1))
    with pytest.raises(RuntimeError, match="out of range"):
        _clear[1, 65_536](torch.empty(1, device="cuda"))


UNSUPPORTED = Error.cudaErrorStreamCaptureUnsupported
MISTAKES = {
    "wait for the stream": (lambda own, _: cuda.cudaStreamSynchronize(own), UNSUPPORTED),
    "wait for the GPU": (lambda *_: cuda.cudaDeviceSynchronize(), UNSUPPORTED),
    "allocate": (lambda *_: cuda.cudaMalloc(byref(c_void_p()), c_size_t(8)), UNSUPPORTED),
    "copy synchronously": (lambda *_: cuda.cudaMemcpy(None, None, c_size_t(0), 4), UNSUPPORTED),
    "query an older event": (lambda _, older: cuda.cudaEventQuery(older), UNSUPPORTED),
    "query its event": (
        lambda own, _: cuda.cudaEventQuery(recorded(own)),
        Error.cudaErrorCapturedEvent,
    ),
    "wait for an older event": (
        lambda own, older: cuda.cudaStreamWaitEvent(own, older, 0),
        Error.cudaErrorStreamCaptureIsolation,
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_fails_and_spoils_the_capture(mistake):
    make, error = MISTAKES[mistake]
    older = recorded(new_stream())
    with capture(ends_with=Error.cudaErrorStreamCaptureInvalidated) as stream:
        assert Error(make(stream, older)) == error


@pytest.mark.parametrize("joins", [True, False])
def test_a_branch_must_rejoin_its_capture(joins):
    x, branch = torch.empty(8, device="cuda"), new_stream()
    with capture(Error.cudaSuccess if joins else Error.cudaErrorStreamCaptureUnjoined) as stream:
        assert cuda.cudaStreamWaitEvent(branch, recorded(stream), 0) == 0
        assert cuda.cudaMemsetAsync(c_void_p(x.data_ptr()), 0, c_size_t(8), branch) == 0
        if joins:
            assert cuda.cudaStreamWaitEvent(stream, recorded(branch), 0) == 0


def test_an_event_of_a_capture_has_no_time():
    with capture(ends_with=Error.cudaSuccess) as stream:
        event = recorded(stream)
    error = cuda.cudaEventElapsedTime(byref(c_float()), event, event)
    assert Error(error) == Error(cuda.cudaGetLastError()) == Error.cudaErrorCapturedEvent
