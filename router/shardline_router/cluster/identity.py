"""Whether a shard holds the model that the router serves, down to its weight files."""

import hashlib

from shardline_protos import inference_pb2 as api
from shardline_protos import wire_pb2 as wire


def files_of(report: wire.Report) -> list[wire.WeightFile]:
    """Those that it has loaded. It may already hold others, which it is about to load."""
    return report.model.files[:]


def weights_of(model: wire.Model) -> api.Weights:
    digests = " ".join(file.digest for file in model.files if not file.adapter)
    digest = digests and hashlib.sha256(digests.encode()).hexdigest()[:16]
    return api.Weights(source=model.source, revision=model.revision, digest=digest)


def other_model(ours: wire.Model, theirs: wire.Model) -> str:
    """How a shard's model differs from the router's, if it has one and it does."""
    if not theirs.source:
        return ""
    if theirs.source != ours.source:
        return f"the shard holds {theirs.source!r:.300} and the router serves {ours.source!r}"
    if theirs.revision != ours.revision:
        return (
            f"the shard holds revision {theirs.revision!r:.100} "
            f"and the router serves {ours.revision!r}"
        )
    if theirs.overrides != ours.overrides:
        return (
            f"the shard loaded it with {theirs.overrides!r:.300} "
            f"and the router serves it with {ours.overrides!r:.300} (--hf-overrides)"
        )
    if _adapters(theirs) != _adapters(ours):
        return (
            f"the shard holds the adapters {_adapters(theirs)!r:.1000} "
            f"and the router serves {_adapters(ours)!r:.1000} (--lora)"
        )
    if (theirs.adapter_slots, theirs.adapter_rank) != (ours.adapter_slots, ours.adapter_rank):
        return (
            f"the shard has room for {theirs.adapter_slots} more adapters of rank "
            f"{theirs.adapter_rank}, and the router wants {ours.adapter_slots} of rank "
            f"{ours.adapter_rank} (--allow-runtime-updates, --max-loras, --max-lora-rank)"
        )
    if _drafter(theirs) != _drafter(ours):
        return (
            f"the shard holds {_drafter(theirs):.500} "
            f"and the router serves with {_drafter(ours):.500} (--speculative-config)"
        )
    return ""


def other_weights(ours: wire.Model, report: wire.Report) -> str:
    """Names a file in which a loaded shard differs from the weights that have been served."""
    served, loaded = ours.files[:], files_of(report)
    if not (served and report.HasField("capacity")) or served == loaded:
        return ""
    odd = next((file for file in served if file not in loaded), None) or loaded[-1]
    return (
        f"it has loaded other weights than this router has been serving: {odd.name!r:.200} of "
        f"{odd.source!r:.300} differs. To change weights, use `shardline reload`, or restart "
        "the router and every shard together"
    )


def _drafter(model: wire.Model) -> str:
    drafter, own = model.drafter, model.drafter.model
    words = drafter.method, own.source and f"{own.source}@{own.revision}", drafter.quantization
    return f"the drafter {' '.join(filter(None, words))!r}" if drafter.method else "no drafter"


def _adapters(model: wire.Model) -> list[str]:
    """In order, since admissions go by their numbers."""
    return [f"{each.name}={each.source}@{each.revision}" for each in model.adapters]
