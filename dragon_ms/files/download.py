"""Downloads that wait when a server asks them to. A URL may hold a secret, so it stays out of files and logs."""

import hashlib
import logging
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from dragon_ms.errors import DataError

logger = logging.getLogger(__name__)

T = TypeVar("T")
_ATTEMPTS = 8
_LONGEST_WAIT = 900  # seconds; the Hub counts requests in windows of five minutes
_ORIGIN = re.compile(r"(https?://)(?:[^/?#]*@)?((?:[\w.-]+|\[[\da-f:]+\])(?::\d+)?)(?=[/?#]|$)", re.IGNORECASE)
_REDACTED = re.compile(r"(https?://[^/?#@]+/)?#sha256=[\da-f]{32}", re.IGNORECASE)


def patiently(request: Callable[[], T]) -> T:
    """Makes a request again for as long as it is answered with 429, each time after the wait that the answer names."""
    for attempt in range(_ATTEMPTS - 1):
        try:
            return request()
        except OSError as error:
            if (headers := rate_limit_of(error)) is None:
                raise
            seconds = _asked_wait(headers, default=2**attempt)
            if seconds > _LONGEST_WAIT:
                raise DataError(f"The server limits requests, and asks to try again in {seconds:,.0f} s.") from None
        logger.warning("The server limits requests (429), so the download goes on in %.0f s", seconds)
        time.sleep(seconds)
    return request()


def rate_limit_of(error: BaseException) -> Mapping[str, str] | None:
    """The headers of the 429 behind an error. huggingface_hub reports one as the cause of a missing file."""
    answers = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((answer.headers for answer in answers if answer is not None and answer.status_code == 429), None)


def download(url: str, to: Path) -> None:
    """Saves what `url` names. A failure says no more of it than its host: the library's own messages quote it."""
    import requests

    def fetch() -> bytes:
        response = requests.get(url, timeout=30)
        response.raise_for_status()
        return response.content

    try:
        contents = patiently(fetch)
    except (OSError, ValueError) as error:
        if isinstance(error, requests.HTTPError):
            reason = f"the server answered {error.response.status_code}"
        elif isinstance(error, ValueError):
            reason = "it is not a valid http or https URL"
        elif isinstance(error, requests.exceptions.ChunkedEncodingError):
            reason = "the connection closed early"
        else:
            reason = f"no answer ({type(error).__name__})"
        raise DataError(f"Cannot download {redacted(url)}: {reason}.") from None
    to.write_bytes(contents)


def _asked_wait(headers: Mapping[str, str], default: float) -> float:
    """From `Retry-After`, in seconds or as a date, or from the Hub's `RateLimit: "api";r=0;t=SECONDS`."""
    from urllib3.exceptions import InvalidHeader
    from urllib3.util import Retry

    try:
        return Retry().parse_retry_after(headers.get("Retry-After", ""))
    except InvalidHeader:
        reset = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
        return int(reset[1]) if reset else default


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
