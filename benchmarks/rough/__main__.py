"""Each rough client beside a bystander, under a cap on memory and time. Run it when idle."""

import argparse
import asyncio
import resource
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import transformers

from benchmarks.contenders import in_rounds
from benchmarks.rough import clients
from benchmarks.rough.watching import Usage, bystander
from tests.rig.checkpoints import SMOLLM, save_llama
from tests.rig.processes import Server

CONTEXT = 131_072
WINDOW = 1.5  # seconds: the least for which a bystander is timed, beside one request
SETTLE = 3  # seconds


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rough", description=__doc__)
    parser.add_argument("--model", help="default: a tiny one, with SmolLM2's tokenizer")
    parser.add_argument("--only", nargs="+", default=clients.CLIENTS, choices=clients.CLIENTS)
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


def save_tiny_model(folder):
    """Its steps are so short that a bystander feels all other work."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    save_llama(folder, vocab_size=len(tokenizer), max_position_embeddings=CONTEXT)
    for stale in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / stale).unlink()
    tokenizer.save_pretrained(folder)
    return folder


def send(server, client, body):
    """Returns how many got each status, and the seconds until the last answer had ended."""

    async def post(session):
        async with session.post(f"http://{server.http_address}{client.path}", data=body) as answer:
            await answer.read()
            return answer.status

    async def post_all():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return await asyncio.gather(*(post(session) for _ in range(client.at_once)))

    start = time.perf_counter()
    return Counter(asyncio.run(post_all())), time.perf_counter() - start


def beside_a_bystander(server, client, body):
    with bystander(server) as seen:
        seen.statuses, seen.seconds = send(server, client, body)
        time.sleep(max(0, WINDOW - seen.seconds))
    return seen


def router_cost(server, usage, client, share):
    body, before = client.rough(share), usage.router_seconds()
    send(server, client, body)
    return usage.router_seconds() - before


def trial(server, usage, name, rounds):
    client = clients.CLIENTS[name]
    turns = {
        "rough": lambda: beside_a_bystander(server, client, client.rough()),
        "plain": lambda: beside_a_bystander(server, client, client.plain()),
    }
    if name in clients.WITHIN_THE_LIMITS:
        turns["tenth"] = lambda: router_cost(server, usage, client, 0.1)
        turns["whole"] = lambda: router_cost(server, usage, client, 1)
    with usage.capped():
        seen = in_rounds(turns, 1 if name in clients.CROWDS else rounds)
    time.sleep(SETTLE * (name in clients.CROWDS))

    def median(turn, figure):
        return statistics.median(getattr(each, figure) for each in seen[turn])

    cells = [
        client.title,
        ", ".join(map(str, sorted({code for each in seen["rough"] for code in each.statuses}))),
        f"{median('rough', 'seconds'):.2f} s",
        f"{median('rough', 'pace') / median('plain', 'pace'):.0%} of {median('plain', 'pace'):.0f}",
        f"{median('rough', 'gap'):.2f} s ({median('plain', 'gap'):.2f})",
        f"{min(seen['whole']) / min(seen['tenth']):.1f}x" if "whole" in seen else "",
        f"{usage.peaks[usage.router] >> 20}, {usage.router.memory_info().rss >> 20}",
        f"{usage.peaks[usage.shard] >> 20}",
    ]
    print("|", " | ".join(cells), "|", flush=True)


def main():
    options = parse()
    _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(options.model or save_tiny_model(Path(folder))) as server,
    ):
        usage = Usage(server)
        idle = (each.memory_info().rss >> 20 for each in (usage.router, usage.shard))
        print("Idle, the router has {} MiB and the shard {}.\n".format(*idle))
        print(
            "| Client | Status | Answered in | Bystander's pace, of that beside a plain request "
            "| Its longest gap (plain) | Router's CPU time, to a tenth of the size "
            "| Router's MiB: peak, after | Shard's peak |\n" + "|---" * 8 + "|"
        )
        for name in options.only:
            trial(server, usage, name, options.rounds)


if __name__ == "__main__":
    main()
