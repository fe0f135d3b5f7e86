"""Why a shard exits."""


class StartError(Exception):
    """The shard cannot serve with this model and these settings. Trying again will not help."""


class Crash(Exception):
    """The shard failed while running, and should be restarted."""


def format_bytes(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**27 else f"{count / 2**20:,.2f} MiB"
