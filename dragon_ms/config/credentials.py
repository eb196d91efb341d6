"""Keeps the secrets in a URL out of the files that a run writes."""

import re
import zlib

_LOGIN = re.compile(r"^([^/?#]*//)?[^/?#]*@")
_SECRET_NAME = "token|key|secret|sig|auth(?!ors?\\b)|pass|pwd|credential|jwt|session|(?<!en)code|hmac"
_SECRET_PARAMETER = re.compile(rf"[^=]*({_SECRET_NAME})[^=]*=.*|[^=]{{16,}}=*", re.I | re.S)


def without_credentials(url: str) -> str:
    """Less `user:password@`, the parameters that are named like secrets, and long ones without a name.

    Such a parameter may also choose the file, so 16 bits of a checksum tell the shortened URLs apart.
    """
    whole, mark, fragment = _LOGIN.sub(r"\1", url).partition("#")
    address, _, query = whole.partition("?")
    kept = "&".join(parameter for parameter in query.split("&") if not _SECRET_PARAMETER.fullmatch(parameter))
    if kept == query:
        return whole + mark + fragment
    return f"{address}{'?' * bool(kept)}{kept}#{zlib.crc32(query.encode(errors='replace')) & 0xFFFF:04x}"
