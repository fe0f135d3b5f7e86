"""The results as rows of Markdown, each beside the same engine's without speculation."""

import math
import statistics

from benchmarks.speculation.engines import PLAIN

HEADING = (
    "| Workload | Engine | Drafter | Decoding | Ratio | Overall | Ratio | Drafted | Accepted |"
    "\n|---|---|---|---|---|---|---|---|---|"
)


def rows(title, engine, turns):
    """`turns` has each drafter's, in the same order."""
    for drafter, own in turns.items():
        cells = [title, engine, drafter]
        for measure in decoding, whole:
            cells.append(f"{measure(own):.1f}")
            cells.append("" if drafter == PLAIN else ratio(measure, own, turns[PLAIN]))
        drafted, accepted = sum(t.drafted for t in own), sum(t.accepted for t in own)
        share = f" ({accepted / drafted:.0%})" if drafted else ""
        cells += ["", ""] if drafter == PLAIN else [f"{drafted:,}", f"{accepted:,}{share}"]
        yield f"| {' | '.join(cells)} |"


def decoding(turns):
    return sum(turn.decoded for turn in turns) / sum(turn.decode_seconds for turn in turns)


def whole(turns):
    return sum(turn.tokens for turn in turns) / sum(turn.seconds for turn in turns)


def ratio(measure, turns, plain):
    """Of all the turns together, with a standard error from the ratios of single ones."""
    value = measure(turns) / measure(plain)
    logs = [math.log(measure([a]) / measure([b])) for a, b in zip(turns, plain, strict=True)]
    error = f" ± {value * statistics.stdev(logs) / math.sqrt(len(logs)):.2f}" if logs[1:] else ""
    return f"{value:.2f}\N{MULTIPLICATION SIGN}{error}"
