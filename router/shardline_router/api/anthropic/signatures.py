"""A thinking block's signature. It proves nothing, but clients drop a block that has none.

It also carries a thought that the client asked not to be shown, so that the model gets it back.
"""

import base64
from contextlib import suppress

_MARK = "shardline:"


def sign(hidden_thought: str) -> str:
    return _MARK + base64.b64encode(hidden_thought.encode()).decode()


def hidden_thought(signature: str) -> str:
    if signature.startswith(_MARK):
        with suppress(ValueError):
            return base64.b64decode(signature.removeprefix(_MARK)).decode()
    return ""
