"""Gathers the stages' rows and logs into two small files, which are whole at any moment."""

import json
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

LOG_BYTES = 1 << 18  # of any one log


@dataclass
class Record:
    """What one stage has left in its folder: rows as it got them, and logs."""

    name: str
    folder: Path
    start: float = field(default_factory=time.monotonic)
    end: float | None = None

    def add(self, what, result, verdict, **figures):
        row = {"what": what, "result": result, "verdict": verdict} | figures
        with (self.folder / "rows").open("a") as rows:
            rows.write(json.dumps(row) + "\n")

    def rows(self):
        path = self.folder / "rows"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []  # but an unfinished one
        return [json.loads(line) for line in lines]

    @property
    def failed(self):
        return any(row["verdict"] == "FAILED" for row in self.rows())

    def summary(self):
        seconds = round((self.end or time.monotonic()) - self.start)
        return {"stage": self.name, "seconds": seconds, "done": bool(self.end), "rows": self.rows()}


class Report:
    def __init__(self, path, **facts):
        self.path, self.log_path = path, path.with_suffix(".log")
        self.facts, self.records = facts, []
        path.parent.mkdir(parents=True, exist_ok=True)

    def table(self):
        return "".join(
            f"{record.name:12}{row['what']:38} {row['verdict']:11} {row['result']}\n"
            for record in self.records
            for row in record.rows()
        )

    def save(self):
        stages = [record.summary() for record in self.records]
        _replace(self.path, json.dumps(self.facts | {"stages": stages}, indent=2))
        logs = [
            f"\n==== {record.name}: {log.stem} ====\n{_clipped(log)}"
            for record in sorted(self.records, key=lambda record: not record.failed)
            for log in sorted(record.folder.glob("*.log"))
        ]
        _replace(self.log_path, self.table() + "".join(logs))


def _clipped(path):
    """The first error is near the start, and the cause of an exit is at the end."""
    with path.open("rb") as file:
        text = file.read(LOG_BYTES // 2)
        if (skipped := path.stat().st_size - LOG_BYTES) > 0:
            text += f"\n[{skipped:,} bytes left out]\n".encode()
            file.seek(skipped, os.SEEK_CUR)
        return (text + file.read(LOG_BYTES // 2)).decode(errors="ignore")


def _replace(path, text):
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(text)
    draft.replace(path)
