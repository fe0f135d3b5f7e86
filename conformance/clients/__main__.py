"""Runs one package's jobs: a list of them on each line of input, and a line of reports for each."""

import asyncio
import importlib
import json
import sys
import traceback

from conformance.clients.job import Job

PATIENCE = 240  # seconds
outside = []


def stay_on_loopback(event, arguments):
    """A new release may bring telemetry that no variable of ours turns off."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        outside.append(repr(host))
        raise PermissionError(f"{host!r} is not the server")


async def report(converse, job):
    try:
        answer, thoughts = await asyncio.wait_for(converse(job), PATIENCE)
    except Exception as error:
        kinds = [kind.__name__ for kind in type(error).__mro__]
        code = getattr(error, "code", None)
        return {"error": traceback.format_exc(-4), "kinds": kinds, "code": code}
    return {"error": None, "calls": job.calls, "answer": answer, "thoughts": thoughts}


async def main(converse, output):
    while line := await asyncio.to_thread(sys.stdin.readline):
        reports = await asyncio.gather(*(report(converse, Job(**job)) for job in json.loads(line)))
        print(
            json.dumps([each | {"outside": outside} for each in reports]), file=output, flush=True
        )


output, sys.stdout = sys.stdout, sys.stderr  # Some packages print.
sys.addaudithook(stay_on_loopback)
asyncio.run(main(importlib.import_module(f"{__package__}.with_{sys.argv[1]}").converse, output))
