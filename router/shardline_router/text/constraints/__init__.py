"""Gets a grammar ready for llguidance, in a process that bounds what that may cost."""

MAX_OPTIONAL_PROPERTIES = 1000  # of one object. The parser has each in mind at every comma.


class Unenforceable(ValueError):
    """No grammar can be written for this."""
