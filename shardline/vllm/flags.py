"""Every flag of `vllm serve`, past and present, and what becomes of it here.

The keywords of `LLM` have the same names, with underscores, and the same fates.

A row has a word for each flag. `name` is a switch, `name=` takes a value, `name=?` may take one,
and `name=+` takes several. `name=a|b` takes a value, and refuses all but those listed.
"""

from dataclasses import dataclass
from typing import Any, Literal

from shardline.settings import ServeSettings, flags_of
from shardline_protos import MAX_LOGPROBS

# Beside these, each flag of `serve` is honoured. translation.py says how.
_HONOURED = """
    config= model= served-model-name=+ lora-modules=+ lora=+ api-key=+ hf-token=? download-dir=
    rope-scaling= rope-theta= grpc grpc-port= data-parallel-size= data-parallel-size-local=
    enable-expert-parallel device-memory-utilization= num-gpu-blocks-override= kv-offloading-size=
    ssl-certfile= ssl-keyfile= ssl-ca-certs= ssl-cert-reqs= disable-uvicorn-access-log
    shutdown-timeout= max-num-queued-reqs= structured-outputs-config= disable-prefix-caching
    spec-method= spec-model= spec-tokens= speculative-model= num-speculative-tokens=
    ngram-prompt-lookup-min=
"""

# Under the reason why results are the same without them.
_NOT_NEEDED = {
    "tool calls and thoughts are parsed unasked": "enable-auto-tool-choice enable-reasoning",
    "a request's priority is always honoured": "scheduling-policy=",
    "a request's own seed makes it repeatable": "seed=",
    "the chat template shows which form of content it takes": """
        chat-template-content-format=auto|string|openai""",
    "a stream sends each step's text at once": "stream-interval=",
    "streams carry no keep-alive comments, so give a proxy a long read timeout": """
        sse-keep-alive-interval=""",
    "the queue is limited in requests, by --max-waiting": "max-num-queued-tokens=",
    "the limits on HTTP headers are fixed": "h11-max-incomplete-event-size= h11-max-header-count=",
    "unknown VLLM_ variables are always ignored": "fail-on-environ-validation",
    "no supported quantization is deprecated": "allow-deprecated-quantization",
    "replies always have it": "enable-prompt-tokens-details enable-request-id-headers",
    "grammars are always llguidance's": "guided-decoding-backend= guided-decoding-disable-fallback",
    "a drafter runs on its target's ranks, and adapts to how well it does": """
        speculative-draft-tensor-parallel-size= ngram-prompt-lookup-max= num-lookahead-slots=""",
    "metrics and step spans count the drafts": "per-request-spec-decode-metrics=",
    "adapters need only --lora, or --allow-runtime-updates": """
        enable-lora max-cpu-loras= lora-dtype= fully-sharded-loras
        lora-extra-vocab-size= specialize-active-lora enable-mixed-moe-lora-format
        enable-moe-shared-loras""",
    "the scheduler has one policy, within --max-num-seqs and --max-num-batched-tokens": """
        scheduler-delay-factor= watermark= max-num-scheduled-tokens= max-num-active-seqs=
        preemption-mode= scheduler-reserve-full-isl prefill-schedule-interval= performance-mode=""",
    "steps always overlap, and long prompts always go in chunks": """
        enable-chunked-prefill async-scheduling num-scheduler-steps= multi-step-stream-outputs
        max-num-partial-prefills= max-long-partial-prefills= long-prefill-token-threshold=
        long-prefill-token-threshold-adaptive""",
    "the cache lays itself out, and --kv-cache-tokens sets its size": """
        block-size= kv-cache-memory-bytes= prefix-caching-hash-algo= prefix-match-unit=
        prefix-cache-retention-interval= disable-hybrid-kv-cache-manager use-v2-block-manager
        kv-sharing-fast-prefill swa-bounded-replay kv-offloading-backend= mamba-cache-dtype=
        mamba-ssm-cache-dtype= mamba-block-size= mamba-cache-mode= use-replayssm
        replayssm-buffer-len= enable-mamba-shared-prefix-checkpoint mamba-cache-philox-rounds=
        enable-mamba-cache-stochastic-rounding""",
    "Shardline has kernels and graphs of its own": """
        compilation-config= optimization-level= cudagraph-capture-sizes=+ cuda-graph-sizes=+
        max-cudagraph-capture-size= max-seq-len-to-capture= attention-backend= attention-config=
        kernel-config= moe-backend= linear-backend= mamba-backend= mamba-ssu-algorithm=
        gdn-prefill-backend= kda-prefill-backend= kda-decode-backend= ir-op-priority=
        sparse-indexer-topk-backend= enable-flashinfer-autotune disable-cascade-attn
        use-fp64-gumbel enable-batch-sharded-sampling enable-cumem-allocator
        disable-async-output-proc""",
    "a group divides all of its work by tensor parallelism": """
        decode-context-parallel-size= dcp-comm-backend= dcp-q-replicate enable-hc-sp
        dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size= all2all-backend= enable-dbo
        ubatch-size= dbo-decode-token-threshold= dbo-prefill-token-threshold= enable-eplb
        eplb-config= num-redundant-experts= eplb-window-size= eplb-step-interval=
        eplb-log-balancedness expert-placement-strategy= enable-ep-weight-filter""",
    "the launcher starts every rank on this host, and replaces any that dies": """
        distributed-executor-backend= worker-use-ray engine-use-ray ray-workers-use-nsight
        master-addr= master-port= data-parallel-address= data-parallel-rpc-port= dp-sync-interval=
        data-parallel-backend= disable-nccl-for-dp-synchronization distributed-timeout-seconds=
        cpu-distributed-timeout-seconds= numa-bind numa-bind-nodes=+ numa-bind-cpus=+
        enable-shm-tensor-arena enable-fault-tolerance fault-tolerance-config=
        data-parallel-supervisor-port= dp-supervisor-probe-interval-s=
        dp-supervisor-probe-timeout-s= dp-supervisor-probe-failure-threshold=""",
    "one router serves every group": """
        api-server-count= renderer-num-workers= disable-frontend-multiprocessing
        tokenizer-pool-size= tokenizer-pool-type= tokenizer-pool-extra-config=""",
    "a checkpoint is always read from its Hugging Face files": """
        tokenizer-mode=auto|hf|slow|mistral config-format=auto|hf|mistral ignore-patterns=+
        safetensors-load-strategy= safetensors-prefetch-num-threads= use-tqdm-on-load
        safetensors-prefetch-block-size= model-loader-extra-config= pt-load-map-location=
        max-parallel-loading-workers=""",
    "weights stay on the device, and --quantization makes them smaller": """
        cpu-offload-gb= cpu-offload-params=+ offload-backend= offload-group-size=
        offload-num-in-group= offload-prefetch-step= offload-params=+""",
    "only text is served": """
        language-model-only limit-mm-per-prompt= allowed-local-media-path= allowed-media-domains=+
        media-io-kwargs= mm-processor-kwargs= mm-processor-cache-gb= mm-processor-cache-type=
        mm-processor-device= disable-mm-preprocessor-cache mm-hasher-algorithm= mm-tensor-ipc=
        mm-shm-cache-max-object-size-mb= mm-encoder-tp-mode= mm-encoder-attn-backend=
        mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path=
        mm-encoder-fp8-scale-save-margin= mm-ipc-gpu-memory-gb= mm-device-do-normalize
        interleave-mm-strings skip-mm-profiling video-pruning-rate= video-pruning-method=
        disable-chunked-mm-input enable-mm-embeds default-mm-loras= enable-tower-connector-lora
        trust-request-mm-kwargs enable-flash-late-interaction max-lora-cls-labels=""",
    "logs follow --log-level and --no-access-log, and never hold a prompt": """
        disable-log-requests enable-log-requests enable-log-outputs enable-log-deltas max-log-len=
        disable-log-stats uvicorn-log-level= disable-access-log-for-endpoints= log-error-stack
        logging-config= log-config-file= aggregate-engine-logging
        enable-logging-iteration-details jit-monitor-mode= jit-monitor-verbose""",
    "metrics, spans and /docs are always the same": """
        show-hidden-metrics-for-version= collect-detailed-traces=+ kv-cache-metrics
        kv-cache-metrics-sample= custom-histogram-buckets= cudagraph-metrics enable-mfu-metrics
        enable-layerwise-nvtx-tracing profiler-config= enable-server-load-tracking
        disable-fastapi-docs enable-offline-docs""",
    "no CORS headers are sent, so a browser needs a proxy that adds them": """
        allowed-origins= allowed-methods= allowed-headers= allow-credentials""",
}

# Under the reason why they cannot be honoured.
_REFUSED = {
    "context parallelism is missing; give those devices to --tensor-parallel-size": """
        prefill-context-parallel-size=1""",
    "to span hosts, run `shardline router` on one and `shardline shard` on each": """
        nnodes=1 node-rank=0 headless data-parallel-rank= data-parallel-start-rank=0
        data-parallel-hybrid-lb data-parallel-external-lb data-parallel-multi-port-external-lb
        enable-elastic-ep elastic-ep-max-dp-size=""",
    "choose devices with CUDA_VISIBLE_DEVICES": "device-ids=",
    "only text generation is served": """
        task=auto|generate runner=auto|generate convert=auto|none pooler-config=
        override-pooler-config= mm-encoder-only diffusion-config= enable-prompt-embeds""",
    "vLLM's plugins do not run here": """
        middleware=+ logits-processors=+ logits-processor-pattern= tool-parser-plugin=
        reasoning-parser-plugin= io-processor-plugin= worker-cls=auto worker-extension-cls=
        scheduler-cls= model-class-overrides= tool-server= additional-config=""",
    "caches and weights are not exchanged with other servers": """
        kv-transfer-config= kv-events-config= ec-transfer-config= ec-manager-config=
        weight-transfer-config= enable-scale-out""",
    "there is no sleep mode": """
        enable-sleep-mode sleep-mode-offload-cudagraph sleep-preserve-parameter-names=+
        enable-nccl-comm-suspend""",
    "the config and the code are the model's own; --hf-overrides changes the config": """
        hf-config-path= code-revision= disable-sliding-window engram-config=""",
    "only --quantization and --kv-cache-dtype say how to quantize": """
        quantization-config= quantization-param-path= calculate-kv-scales
        kv-cache-dtype-skip-layers=+""",
    "an adapter is LoRA, and all of it is applied": """
        lora-target-modules=+ long-lora-scaling-factors=+ enable-lora-bias enable-prompt-adapter
        prompt-adapters=+""",
    f"logprobs are the model's own, with at most {MAX_LOGPROBS} alternatives": f"""
        logprobs-mode=raw_logprobs max-logprobs={"|".join(map(str, range(MAX_LOGPROBS + 1)))}""",
    "the tokenizer is always loaded; a request may still send token ids": """
        skip-tokenizer-init tokens-only""",
    "a request asks for that itself, with return_token_ids or stream_options": """
        return-tokens-as-token-ids enable-force-include-usage""",
    "prompts and outputs cannot be shaped in that way": """
        response-role=assistant trust-request-chat-template exclude-tools-when-tool-choice-none
        tool-strict-level=auto reasoning-config= watermark-config= cohere-is-reasoning-model
        cohere-format= anthropic-disabled-thinking-effort=auto
        guided-decoding-disable-any-whitespace guided-decoding-disable-additional-properties""",
    "the API does not give that": """
        enable-return-routed-experts return-sampling-mask enable-trace-replay aux-output-config=
        enable-per-request-metrics enable-tokenizer-info-endpoint fingerprint-mode=none
        fingerprint-value=""",
    "leave that to a proxy in front": "uds= root-path= ssl-ciphers= enable-ssl-refresh",
}

SHORT = {
    "q": "quantization",
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "ep": "enable-expert-parallel",
    "dcp": "decode-context-parallel-size",
    "pcp": "prefill-context-parallel-size",
    "dp": "data-parallel-size",
    "dpl": "data-parallel-size-local",
    "dpn": "data-parallel-rank",
    "dpr": "data-parallel-start-rank",
    "dpa": "data-parallel-address",
    "dpp": "data-parallel-rpc-port",
    "dpb": "data-parallel-backend",
    "dph": "data-parallel-hybrid-lb",
    "dpe": "data-parallel-external-lb",
    "dpm": "data-parallel-multi-port-external-lb",
    "n": "nnodes",
    "r": "node-rank",
    "asc": "api-server-count",
    "sc": "speculative-config",
    "dc": "diffusion-config",
    "ac": "attention-config",
    "cc": "compilation-config",
    "O": "optimization-level",
}

SECRETS = "api-key", "hf-token", "shard-secret"
# Taking an empty value, or "None", to leave one of these unset would leave a server open.
GUARDS = "api-key", "shard-secret", "tls-cert", "tls-key", "tls-client-ca"

Given = dict[str, Any]
"""By each flag's full name, in the order given. A command line's values are bools, strings, lists
of strings and None. Those of `LLM` are as Python has them."""

Fate = Literal["honoured", "not needed", "refused"]
Takes = Literal["nothing", "one", "at most one", "several"]
_TAKES: dict[str, Takes] = {"?": "at most one", "+": "several"}


@dataclass(frozen=True)
class Flag:
    name: str
    takes: Takes
    fate: Fate
    reason: str = ""
    usual: tuple[str, ...] = ()  # the only values that are not refused, if it has any

    def __str__(self) -> str:
        return f"--{self.name}"


def _row(words: str, fate: Fate, reason: str = "") -> list[Flag]:
    flags = []
    for word in words.split():
        name, has_value, rest = word.partition("=")
        takes = _TAKES.get(rest, "one") if has_value else "nothing"
        usual = tuple(rest.split("|")) if rest and takes == "one" else ()
        flags.append(Flag(name, takes, fate, reason, usual))
    return flags


_OURS = " ".join(
    flag[2:] + ("" if field.annotation is bool else "=")
    for name, field in ServeSettings.model_fields.items()
    for flag in flags_of(name, field)
    if flag.startswith("--")
)
FLAGS = {
    flag.name: flag
    for row in [
        _row(f"{_OURS} {_HONOURED}", "honoured"),
        *(_row(words, "not needed", reason) for reason, words in _NOT_NEEDED.items()),
        *(_row(words, "refused", reason) for reason, words in _REFUSED.items()),
    ]
    for flag in row
}
OBJECTS = {"rope-scaling", "structured-outputs-config"} | {
    name.replace("_", "-")
    for name, field in ServeSettings.model_fields.items()
    if field.annotation == dict[str, Any]
}
