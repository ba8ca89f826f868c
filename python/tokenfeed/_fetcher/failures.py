"""Turns the clients' errors into Failures.

Their own text is never passed on whole, as it repeats signed URLs and servers' echoes of keys.
"""

import os
import re
from collections.abc import Iterator
from typing import Any

from tokenfeed._fetcher.messages import Failure

CHANGED = (
    "the object has changed since it was listed, or since its manifest was written. Restore it, "
    "and open the corpus again."
)
_KEYS = (
    "Check the keys in storage_options or the environment, and that a signed URL has not expired. "
    'For a public bucket, pass storage_options={"skip_signature": True}.'
)
_HUB_KEYS = "Check the repository's name and your access to it, and set HF_TOKEN if it needs one."
_WRONG_REGION = "BareRedirect|<Code>(AuthorizationHeaderMalformed|IllegalLocationConstraint)"
_NO_KEYS = "token request|/latest/api/token|/latest/meta-data"
# Signs of why a request got no answer, and our words for each.
_SILENCES = {
    "(?i)certificate": "its certificate is not trusted",
    "(?i)dns error|name or service|name resolution": "its name is not known",
    "(?i)connection ?refused": "it refuses connections",
    "(?i)timed ?out|TimeoutError|kind: Timeout": "it timed out",
    "TooManyRedirects": "it redirects without end",
    "HTTP error|HttpError|reqwest|(Connection|Transport|Protocol)Error": "the connection broke",
}


def failure_for(error: BaseException, options: dict[str, Any]) -> Failure:
    if isinstance(error, Failure):
        return error
    if type(error).__name__ == "PanicException":  # From Rust.
        return Failure(
            "no request can be made with these settings. Check that the endpoint starts with "
            "http:// or https://, and that no key ends with a line break.",
            "options",
        )
    if not isinstance(error, Exception):
        raise error
    text = f"{' '.join(kind.__name__ for kind in type(error).__mro__)} {error}"
    if (response := getattr(error, "response", None)) is not None:  # From huggingface_hub.
        wait = response.headers.get("Retry-After", "")
        return _refusal(response.status_code, "", _HUB_KEYS, int(wait) if wait.isdecimal() else 0)
    if re.search(_NO_KEYS, text):
        cause = "no keys were given, and the machine's own could not be had"
        return Failure(f"{cause}. {_KEYS} To use ~/.aws, set AWS_PROFILE.", "unreachable")
    if re.search(_WRONG_REGION, text):
        return Failure(
            'the bucket is in another region. Pass its own, as storage_options={"region": '
            '"eu-west-1"}, or set AWS_REGION.'
        )
    if status := re.search(r"status code: (\d{3})", text):
        code = re.search(r"<Code>([A-Za-z]{1,40})</Code>", text)
        return _refusal(int(status[1]), code[1] if code else "", _KEYS)
    if re.search("RangeNotSupported|NotPartial", text):
        return Failure(
            "the server sends the whole file when asked for a range of its bytes. Use one that "
            "supports ranges, such as nginx, or download the files.",
            "range",
        )
    for sign, cause in _SILENCES.items():
        if re.search(sign, text):
            way_out = "Check the URL, the endpoint and the network."
            return Failure(f"the server can't be reached ({cause}). {way_out}", "unreachable")
    return Failure(f"it can't be read ({harmless_text(error, options)}). Check the URL.")


def _refusal(status: int, code: str, keys: str, wait: float = 0) -> Failure:
    said = f"HTTP {status} {code}".rstrip()
    if status in (408, 429) or (status >= 500 and status != 501) or code == "RequestTimeout":
        return Failure(f"the server is busy or down ({said}). Try again later.", "busy", wait)
    if status in (401, 403) or code in ("ExpiredToken", "InvalidToken"):
        return Failure(f"permission is denied ({said}). {keys}", "denied")
    if status in (404, 410):
        return Failure(f"it does not exist ({said}). Check the URL, or restore it.", "missing")
    if status in (412, 416):
        return Failure(CHANGED, "range")
    return Failure(f"the server refuses the request ({said}). Check the URL and storage_options.")


def harmless_text(error: Exception, options: dict[str, Any]) -> str:
    """The error's first line, without URLs, options' values, or keys from the environment."""
    line = re.sub(r"\w+://\S+", "…", f"{type(error).__name__}: {error}".partition("\n")[0])
    keys = [value for name, value in os.environ.items() if re.search("KEY|TOKEN|SECRET", name)]
    for secret in sorted([*_strings_in(options), *keys], key=len, reverse=True):
        line = line.replace(secret, "…") if len(secret) > 2 else line
    return line[:200]


def _strings_in(options: dict[str, Any]) -> Iterator[str]:
    for value in options.values():
        if isinstance(value, dict):
            yield from _strings_in(value)
        elif isinstance(value, str):
            yield value
