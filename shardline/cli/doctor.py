"""`doctor`."""

import signal
import sys

import click

from shardline.cli.options import option
from shardline.doctor import report
from shardline.doctor.findings import judge, stops_a_start
from shardline.doctor.gathering import gather


@click.command()
@option("--json", "as_json", is_flag=True, help="Print JSON.")
@option(
    "--timeout",
    type=click.FloatRange(0, 3600, min_open=True),
    default=30,
    help="Seconds to wait for the probes, which run at once.",
)
def doctor(as_json: bool, timeout: float) -> None:
    """Describe this machine, and what would stop or slow a start.

    Exits with 1 only if something would stop one. The output can be pasted into a bug report.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the probes end too
    facts = gather(timeout)
    findings = judge(facts)
    click.echo((report.as_json if as_json else report.as_text)(facts, findings))
    sys.exit(1 if stops_a_start(findings) else 0)
