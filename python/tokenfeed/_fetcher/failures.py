"""Turns the clients' errors into Failures.

Their own text is never passed on whole, as it repeats signed URLs and servers' echoes of keys.
"""

import os
import re
from collections.abc import Iterator
from typing import Any

from tokenfeed._fetcher.messages import Failure

CHANGED = (
    "the object has changed since it was listed, or since its manifest was written. Restore it to "
    "go on, or start over with the new version."
)
_LOG_IN = {
    "s3": "Run `aws configure` or `aws sso login`, or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
    "AWS_SECRET_ACCESS_KEY. For a public bucket, set AWS_SKIP_SIGNATURE=true.",
    "gs": "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS. For "
    "a public bucket, set GOOGLE_SKIP_SIGNATURE=true.",
    "az": "Run `az login` as a Storage Blob Data Reader, or set AZURE_STORAGE_ACCOUNT_KEY. For a "
    "public container, set AZURE_SKIP_SIGNATURE=true.",
}
_CHECK_KEYS = {
    **{
        scheme: f"Check the keys, and that they may read it. {way}"
        for scheme, way in _LOG_IN.items()
    },
    "hf": "Check the repository's name and your access. Run `hf auth login`, or set HF_TOKEN.",
}
_CHECK_URL = "Check the keys in the URL, and that a signed URL has not expired."
_THROTTLED = "(?i)throttl|too ?many ?requests|rate ?exceeded|RESOURCE_EXHAUSTED"
# Signs of why a login gives no keys, and our words for each.
_FAULTS_OF_LOGINS = {
    "(?i)expired|invalid_grant|reauth|SSOToken|TokenRetrieval": "the login has expired",
    "NoLoginError|CLI not found|run 'az login'": "no keys were given, and no login was found",
    "ProfileNotFound": "the profile does not exist",
    "(Connection|Transport|Timeout|ServiceRequest)Error": "the login's server can't be reached",
}
_WRONG_REGION = "BareRedirect|<Code>(AuthorizationHeaderMalformed|IllegalLocationConstraint)"
_NO_KEYS = "token request|/latest/api/token|/latest/meta-data"
# Signs of why a request got no answer, and our words for each.
_SILENCES = {
    "(?i)certificate": "its certificate is not trusted",
    "(?i)dns error|name or service|name resolution": "its name is not known",
    "(?i)connection ?refused": "it refuses connections",
    "(?i)timed ?out|TimeoutError|kind: Timeout": "it timed out",
    "TooManyRedirects": "it redirects without end",
    "HTTP error|HttpError|reqwest|(Connection|Transport|Protocol|HTTPClient)Error"
    "|Service(Request|Response)Error": "the connection broke",
}


class NoLoginError(Exception):
    """A chain of credentials has ended without any."""


def failure_of_login(error: Exception, scheme: str) -> Failure:
    """None of the library's text is shown, as it may hold what a program for keys has printed."""
    if isinstance(error, ImportError):
        return _not_installed(error)
    text = _text_of(error)
    if re.search(_THROTTLED, text):
        return Failure("the login's server is busy. Try again later.", "busy")
    causes = (cause for sign, cause in _FAULTS_OF_LOGINS.items() if re.search(sign, text))
    code = re.search(r"occurred \((\w{1,40})\)|(AADSTS\d+|PERMISSION_DENIED)", text)
    name = (code[1] or code[2]) if code else type(error).__name__
    return Failure(
        f"{next(causes, f'the login gives no keys ({name})')}. {_LOG_IN[scheme]}", "login"
    )


def failure_for(error: BaseException, options: dict[str, Any], url: str = "") -> Failure:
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
    if isinstance(error, ImportError):
        return _not_installed(error)
    text, keys = _text_of(error), _CHECK_KEYS.get(url.partition(":")[0], _CHECK_URL)
    if "OfflineModeIsEnabled" in text:
        return Failure("the Hub's client is set to be offline. Unset HF_HUB_OFFLINE.", "options")
    if isinstance(response := getattr(error, "response", None), dict):  # From botocore.
        return _refusal(
            response["ResponseMetadata"]["HTTPStatusCode"], response["Error"]["Code"], keys
        )
    if response is not None:  # From huggingface_hub, or from Azure's library.
        return _refusal(response.status_code, "", keys, _wait_in(response.headers))
    if re.search(_NO_KEYS, text):
        return Failure(f"no token could be had with the given settings. {keys}", "login")
    if re.search(_WRONG_REGION, text):
        return Failure(
            "the bucket is in another region. Give its own as AWS_REGION, or in Python as "
            'storage_options={"region": "eu-west-1"}.',
            "region",
        )
    if status := re.search(r"status code: (\d{3})", text):
        code = re.search(r"<Code>([A-Za-z]{1,40})</Code>", text)
        return _refusal(int(status[1]), code[1] if code else "", keys)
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


def _text_of(error: Exception) -> str:
    return f"{' '.join(kind.__name__ for kind in type(error).__mro__)} {error}"


def _not_installed(error: ImportError) -> Failure:
    return Failure(
        f"it needs {error.name or 'a library'}, which can't be imported. Install the extra "
        "tokenfeed[remote]: in a clone, pip install '.[remote]'.",
        "options",
    )


def _wait_in(headers: Any) -> int:
    """The Hub's RateLimit is like '"api";r=0;t=55': the requests and the seconds that are left."""
    found = re.search(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)", headers.get("RateLimit", ""))
    seconds = found[1] if found else headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0


def _refusal(status: int, code: str, keys: str, wait: float = 0) -> Failure:
    said = f"HTTP {status} {code}".rstrip()
    if status == 429 and wait:
        cause = f"its limit on requests is used up ({said}), and it asks to wait {wait:.0f} s"
        return Failure(f"{cause}. Try again later; a login may raise the limit.", "busy", wait)
    if status == 402:
        return Failure(
            f"the allowance for downloads is used up ({said}). Check your account's plan."
        )
    if status in (408, 429) or (status >= 500 and status != 501) or code == "RequestTimeout":
        return Failure(f"the server is busy or down ({said}). Try again later.", "busy", wait)
    if status in (401, 403) or code in ("ExpiredToken", "InvalidToken", "TokenRefreshRequired"):
        return Failure(f"permission is denied ({said}). {keys}", "denied")
    if status in (404, 410):
        return Failure(f"it does not exist ({said}). Check the URL, or restore it.", "missing")
    if status in (412, 416):
        return Failure(CHANGED, "range")
    return Failure(f"the server refuses the request ({said}). Check the URL and the endpoint.")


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
