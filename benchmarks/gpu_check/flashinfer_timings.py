"""Our attention beside FlashInfer's, on the same queries and pages, where that is installed."""

from importlib.util import find_spec

WORKSPACE_BYTES = 512 << 20  # for the partial results of its split-KV


def flashinfer_timings(stage):
    if not (stage.mode.is_timed and find_spec("flashinfer")):
        stage.report("FlashInfer", "it needs a GPU, and flashinfer-python installed", "skipped")
        return
    import flashinfer

    for shape in stage.mode.attention:
        with stage.attempt(f"attention, {shape}", verdict="skipped"):
            time_both(stage, flashinfer, shape)


def time_both(stage, flashinfer, shape):
    import torch

    from benchmarks.gpu_check.clock import seconds_in_a_graph
    from benchmarks.gpu_check.timings import Attention

    step = Attention(stage.mode, *shape)
    q = step.q.unflatten(1, (step.heads, step.head_size))
    # Its "HND" layout is [pages, keys or values, heads, tokens, head size].
    caches = [cache.transpose(1, 2).contiguous() for cache in step.caches]
    sequences, pages = step.pages.shape
    page_tokens = caches[0].shape[3]
    integers = {"dtype": torch.int32, "device": q.device}
    paging = (
        pages * torch.arange(sequences + 1, **integers),
        step.pages.flatten(),
        torch.full((sequences,), (step.context - 1) % page_tokens + 1, **integers),
    )
    sizes = step.heads, step.kv_heads, step.head_size, page_tokens
    types = {"q_data_type": q.dtype, "kv_data_type": q.dtype}
    workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=q.device)
    if step.tokens == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "HND", use_tensor_cores=True
        )
        wrapper.plan(*paging, *sizes, **types)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND")
        wrapper.plan(step.starts, *paging, *sizes, causal=True, **types)

    def run():
        for layer in range(step.layers):
            out = wrapper.run(q, caches[layer % len(caches)])
        return out

    ours, theirs = (seconds_in_a_graph(stage, work) / step.layers for work in (step.run, run))
    expected = run().flatten(1).float()
    apart = ((step.out - expected).norm() / expected.norm()).item()
    result = f"ours {1e6 * ours:,.1f} us, its {1e6 * theirs:,.1f} us; results {apart:.2%} apart"
    stage.time(step.name, result, seconds=ours, flashinfer_seconds=theirs, apart=apart)
