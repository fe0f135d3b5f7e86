"""Keeps paths and other programs' messages fit for a public bug report."""

import os
import re
from pathlib import PurePath

_SECRET_NAME = re.compile("TOKEN|SECRET|PASSWORD|CREDENTIAL|KEY", re.IGNORECASE)
_SHORTEST_SECRET = 6  # Shorter values are switches and counts, such as TOKENIZERS_PARALLELISM's.


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "<secret>")
    text = re.sub(r"(?<=://)[^/\s]+(?=@)|\bhf_[A-Za-z0-9]{20,}", "<secret>", text)

    # From the environment only: the password database can be a network service, and hang.
    home = PurePath(os.environ.get("HOME", "/"))
    if home.name:
        text = re.sub(rf"(?<![\w.-]){re.escape(str(home))}(?![\w-])", "~", text)
    text = re.sub(r"(?<=/home/)[^/\s'\"]+", "<user>", text)
    for user in filter(None, (os.environ.get("USER"), os.environ.get("LOGNAME"), home.name)):
        text = re.sub(rf"(?<![^\W_]){re.escape(user)}(?![^\W_])", "<user>", text)
    return text
