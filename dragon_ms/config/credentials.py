"""Keeps a URL out of the files and logs that a run writes: any part beyond its host may be a secret."""

import hashlib
import re

_ORIGIN = re.compile(r"(https?://)(?:[^/?#]*@)?((?:[\w.-]+|\[[\da-f:]+\])(?::\d+)?)(?=[/?#]|$)", re.IGNORECASE)
_REDACTED = re.compile(r"(https?://[^/?#@]+/)?#sha256=[\da-f]{32}", re.IGNORECASE)


def redacted(url: str) -> str:
    """The host, and a digest of the address. That leaves out the login, or a password could be guessed from it."""
    if is_redacted(url):
        return url
    origin = _ORIGIN.match(url)
    host, rest = (f"{origin[1]}{origin[2]}/", url[origin.end() :]) if origin else ("", url)
    digest = hashlib.sha256((host + rest).encode(errors="replace")).hexdigest()[:32]
    # Before a later @, what looks like the host may be the start of a login with a slash in it.
    return f"{'' if '@' in rest else host}#sha256={digest}"


def is_redacted(url: str) -> bool:
    return bool(_REDACTED.fullmatch(url))
