"""Each width's speeds in alternating rounds, and its perplexities. Run it on an idle machine."""

import argparse
import json
import statistics
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import contenders
from benchmarks.peers.__main__ import WORKLOADS
from benchmarks.peers.ceilings import Ceilings
from benchmarks.widths import peers
from benchmarks.widths.chart import draw
from benchmarks.widths.perplexity import perplexity, texts_for
from tests.rig.checkpoints import SMOLLM

# By bits: llama.cpp's type and OpenVINO's. Below 16 bits, Shardline serves llama.cpp's own file.
WIDTHS = {16: ("F16", "fp16"), 8: ("Q8_0", "int8"), 4: ("Q4_0", "int4")}
TARGET = 1.15


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.widths", description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bits", type=int, nargs="+", default=[*WIDTHS], choices=WIDTHS)
    parser.add_argument("--windows", type=int, default=8, help="of 512 tokens, for perplexity")
    parser.add_argument("--llama-cpp", required=True, metavar="PYTHON", help="of its environment")
    parser.add_argument("--openvino", metavar="PYTHON", help="of its environment")
    return parser.parse_args()


def measure(options, bits, ceilings, stack):
    model, (ggml_type, openvino_type) = options.model, WIDTHS[bits]
    file = peers.gguf_file(model, ggml_type, options.llama_cpp)
    commands = {"llama.cpp": (options.llama_cpp, "llama_cpp_peer.py", file)}
    if python := options.openvino:
        folder = peers.openvino_folder(model, openvino_type, python)
        commands["OpenVINO"] = python, "openvino_peer.py", folder
    others = {name: stack.enter_context(peers.running(*each)) for name, each in commands.items()}
    served, arithmetic = (model, "bfloat16") if bits == 16 else (str(file), "auto")

    texts = texts_for(model, options.windows)
    scored = partial(perplexity, texts=texts, threads=ceilings.threads)
    perplexities = {name: peer.ask("score", texts=texts) for name, peer in others.items()}
    perplexities["Shardline"] = scored(served, activation_dtype=arithmetic)
    perplexities["in float32"] = scored(served, activation_dtype="float32")
    if bits < 16:
        perplexities["--quantization"] = scored(model, quantization=f"int{bits}")
    print(f"{bits} bits, perplexity: {listed(perplexities, 3)}", flush=True)

    ours = stack.enter_context(contenders.shardline(served, "--activation-dtype", arithmetic))
    found = {"bits": bits, "perplexity": perplexities, "speeds": {}, "rounds": {}}
    for title, (load, _) in WORKLOADS.items():
        trials = {"Shardline": partial(lambda load: ours.turn(load)["seconds"], load)}
        for name, peer in others.items():
            peer.tune(load)
            trials[name] = partial(peer.seconds, load)
        if is_one_stream := title == "1 stream":
            trials["limit"] = lambda: file.stat().st_size / ceilings.bytes_per_second()
        rounds = found["rounds"][title] = contenders.in_rounds(trials, options.rounds)
        limit = is_one_stream and 1 / statistics.median(rounds.pop("limit"))
        tokens = load.requests * (load.input_tokens if title == "Prefill" else load.output_tokens)
        rates = {name: tokens / statistics.median(each) for name, each in rounds.items()}
        found["speeds"][title] = rates
        ratio = rates["Shardline"] / max(rates[name] for name in others)
        share = f"; {rates['Shardline'] / limit:.0%} of the limit, {limit:.0f}" if limit else ""
        print(
            f"  {title:14} {listed(rates, 0)}: {ratio:.2f}x, {TARGET}x required{share}", flush=True
        )
    return found


def listed(figures, digits):
    return ", ".join(f"{name} {value:,.{digits}f}" for name, value in figures.items())


def main():
    options, ceilings, widths = parse(), Ceilings(avx2_only=False), []
    for bits in options.bits:
        with ExitStack() as stack:
            widths.append(measure(options, bits, ceilings, stack))
    name = Path(options.model).name
    stem = Path("build", f"{name}-widths")
    Path(f"{stem}.json").write_text(json.dumps(widths, indent=2))
    draw(widths, name, f"{stem}.png")
    print(f"Wrote {stem}.json and .png")


if __name__ == "__main__":
    main()
