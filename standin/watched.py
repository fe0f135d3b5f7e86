"""`shardline`, whose shards report their counts for each step: python -m standin.watched serve ...

It also forgives the custom all-reduce's trial run its sum. The stand-in adds nothing up, so every
group would otherwise fall back to NCCL.
"""

import os
import re

from shardline.cli import main
from shardline.processes import prepare_environment
from standin.ledger import Counts, counting


def steps_in(output: str, pid: int) -> list[Counts]:
    lines = re.findall(rf"step of {pid}: ([\d ]+);", output)
    return [Counts(*map(int, line.split())) for line in lines]


def counted(run):
    def wrapper(*arguments):
        with counting() as counts:
            run(*arguments)
        numbers = " ".join(map(str, vars(counts).values()))
        os.write(2, f"step of {os.getpid()}: {numbers};\n".encode())

    return wrapper


def forgiving(rehearse):
    def wrapper(*arguments):
        complaint = rehearse(*arguments)
        return "" if "wrong sum" in complaint else complaint

    return wrapper


if __name__ == "__main__":
    prepare_environment()
    from shardline_shard.collectives.gpu.custom import Custom
    from shardline_shard.service.worker import Worker

    Custom._rehearse = forgiving(Custom._rehearse)
    Worker._run = counted(Worker._run)
    main()
