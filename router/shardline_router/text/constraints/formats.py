"""The formats of strings, as patterns. Each allows only what pydantic and zod both accept."""

_HEX = "[0-9a-fA-F]"
_YEAR = "(?:[0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = (
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
)
_DATE = f"(?:{_YEAR}-(?:{_DAY})|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_CLOCK})"
_HOURS = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_DAYS = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_EMAIL = rf"[\w+-]+(?:\.[\w+-]+)*@(?:{_LABEL}\.)+[a-zA-Z]{{2,}}"
_PATH = rf"(?:[\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_PLACE = f"{_HOST}(?::[0-9]{{1,4}})?"
_SCHEME = r"[a-zA-Z][a-zA-Z0-9+.-]*://(?:[\w.~-]+(?::[\w.~-]+)?@)?"
_TAIL = f"(?:[/?]{_PATH})?(?:#{_PATH})?"
_URI = f"{_SCHEME}{_PLACE}{_TAIL}"


def _groups(most: int) -> str:
    return f"(?:{_GROUP}(?::{_GROUP}){{0,{most - 1}}})?" if most else ""


_SHORTENED = "|".join(f"{_groups(count)}::{_groups(7 - count)}" for count in range(8))
_IPV6 = f"(?:(?:{_GROUP}:){{7}}{_GROUP}|{_SHORTENED})"
_IPV4_INTERFACE = f"{_IPV4}/(?:3[0-2]|[12]?[0-9])"
_IPV6_INTERFACE = f"{_IPV6}/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(letter: str) -> str:
    """The bits that pad the last letter are zero."""
    return f"(?:{letter}{{4}})*(?:{letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


_WHOLE = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": _EMAIL,
    "name-email": rf"\w+(?: \w+)* <{_EMAIL}>",
    "hostname": _HOST,
    "uri": _URI,
    "uri-reference": f"{_URI}|/?[\\w.~-]*{_TAIL}",
    "multi-host-uri": f"{_SCHEME}{_PLACE}(?:,{_PLACE})*{_TAIL}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "jwt": r"[\w-]+\.[\w-]+\.[\w-]*",
    "fraction": r"-?[0-9]+(?:/[1-9][0-9]*|\.[0-9]+)?",
}
PATTERNS = {name: f"^(?:{pattern})$" for name, pattern in _WHOLE.items()}

# llguidance has fuller patterns for these, but only for values. Its dates have no leap years.
NATIVE = frozenset({"duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid", "unknown"})
# These say what a string is for, and nothing of its text.
ANY_TEXT = frozenset({"binary", "password", "path", "file-path", "directory-path"})
