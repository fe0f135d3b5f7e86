"""Turns the keywords of vLLM's `LLM` into the settings of `serve`."""

from typing import Any

from shardline.settings import ServeSettings

# None of these changes a result.
_WITHOUT_EFFECT = {
    # Room for adapters, and whether to split them. Here each gets its own, and is split.
    "enable_lora",
    "fully_sharded_loras",
    "max_loras",
    "max_cpu_loras",
    "max_lora_rank",
    # How vLLM runs a model
    "async_scheduling",
    "block_size",
    "compilation_config",
    "disable_async_output_proc",
    "distributed_executor_backend",
    "enable_chunked_prefill",
    "enable_expert_parallel",
    "guided_decoding_backend",
    "max_parallel_loading_workers",
    "max_seq_len_to_capture",
    "scheduling_policy",
    # What it prints, and limits that it sets on requests
    "disable_log_stats",
    "use_tqdm_on_load",
    "limit_mm_per_prompt",
    "max_logprobs",
}
# With these values, they ask for what Shardline does anyway.
_HARMLESS_AS: dict[str, tuple[object, ...]] = {
    "cpu_offload_gb": (0,),
    "download_dir": (None,),
    "enable_sleep_mode": (False,),
    "pipeline_parallel_size": (1,),
    "runner": ("auto", "generate"),
    "skip_tokenizer_init": (False,),
    "speculative_config": (None,),
    "task": ("auto", "generate"),
}
_RENAMED = {"data_parallel_size": "replicas"}
_DTYPES = {"half": "float16", "float": "float32"}


def as_settings(keywords: dict[str, Any]) -> dict[str, Any]:
    """What is not known stays, for the settings to refuse by name."""
    settings = {}
    for name, value in keywords.items():
        if name in ServeSettings.model_fields:
            if value is not None:  # which in vLLM leaves any to its default
                settings[name] = value
        elif name not in _WITHOUT_EFFECT and value not in _HARMLESS_AS.get(name, ()):
            settings[_RENAMED.get(name, name)] = value
    if dtype := str(settings.pop("dtype", "")).removeprefix("torch."):
        settings["dtype"] = _DTYPES.get(dtype, dtype)
    return settings
