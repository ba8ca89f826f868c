"""Takes the keys out of what a corpus knows about its URLs, before that is stored."""

import re
from collections.abc import Mapping
from typing import Any

from tokenfeed._fetcher import urls

# obstore's options that are known to hold no secret. Any other may.
_HARMLESS = re.compile(
    r"(aws_|azure_|google_)?(storage_)?"
    r"((default_)?region|(\w+_)?endpoint(_url)?|base_url|proxy_url|proxy_excludes|authority_host"
    r"|bucket(_name)?|account_name|container_name|prefix"
    r"|skip_signature|request_payer|virtual_hosted_style_request|s3_express|use_emulator"
    r"|service_account(_path)?|client_id|tenant_id|use_azure_cli|retry_config"
    r"|allow_http|allow_invalid_certificates|http[12]_only|user_agent|(\w+_)?timeout)"
)
_KEYS_IN_URL = re.compile(r"(?<=//)[^/]*@|\?.*")  # A password, or a signature.
_NESTED = ("config", "client_options")


def options_without_keys(options: Mapping[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for name, value in options.items():
        if name in _NESTED and isinstance(value, Mapping):
            kept[name] = options_without_keys(value)
        elif _HARMLESS.fullmatch(str(name).lower()):
            kept[name] = _KEYS_IN_URL.sub("", value) if isinstance(value, str) else value
    return kept


def addresses_without_keys(addresses: Mapping[str, Any]) -> dict[str, Any]:
    """Of `Remote.addresses`. The commits of the Hub's repositories stay."""
    return {url: ["", ""] if urls.is_web(url) else more for url, more in addresses.items()}
