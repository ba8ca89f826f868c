# mypy: disable-error-code="no-untyped-call"
"""Google Cloud Storage, with google-auth's chain of credentials."""

import functools
import json
import os
from pathlib import Path
from typing import Any

from tokenfeed._fetcher.clouds.aws import botocore_client, listing_by
from tokenfeed._fetcher.clouds.cloud import Cloud
from tokenfeed._fetcher.clouds.login import Access, Source
from tokenfeed._fetcher.failures import NoLoginError
from tokenfeed._fetcher.messages import Entry

_KEY_FILE = ("service_account", "service_account_path")
_KEYS = (*_KEY_FILE, "service_account_key", "bearer_token", "skip_signature", "credential_provider")
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_TIMEOUT = 20  # Seconds.


class Google(Cloud):
    scheme, prefix = "gs", "GOOGLE_"

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(options)
        if path := os.environ.get("SERVICE_ACCOUNT"):  # obstore reads this one without a prefix.
            self.given.setdefault("service_account", path)
        if not self.first(*_KEYS):
            folder = os.environ.get("CLOUDSDK_CONFIG", "~/.config/gcloud")
            gclouds = f"{folder}/application_default_credentials.json"
            chosen = self.options.get("application_credentials")
            self.use_login([self.first("application_credentials") or gclouds], chosen)

    @staticmethod
    def start(*arguments: Any) -> Source:
        import google.auth

        [path] = arguments
        if path:
            return _source_of(google.auth.load_credentials_from_file(path)[0])
        try:
            # With scopes, it would also look up a federated login's project, which we don't need.
            return _source_of(google.auth.default()[0])
        except google.auth.exceptions.DefaultCredentialsError as error:
            raise NoLoginError if "credentials were not found" in str(error) else error from None

    def listing(self, bucket: str, prefix: str, access: Access) -> dict[str, Entry | None]:
        """GCS answers S3's request for a listing."""
        endpoint = self.first("base_url") or "https://storage.googleapis.com"
        client = botocore_client(is_signed=False, endpoint_url=endpoint)
        if not self.first("skip_signature"):
            header = {"Authorization": f"Bearer {self._token(access)}"}
            client.meta.events.register(
                "before-send", lambda request, **_: request.headers.update(header)
            )
        return listing_by(client, Bucket=bucket, Prefix=prefix)

    def _token(self, access: Access) -> Any:
        from google.oauth2.service_account import Credentials

        if provider := self.first("credential_provider"):
            return provider()["token"]
        if token := dict(access.keys).get("token") or self.first("bearer_token"):
            return token
        key = self.first("service_account_key") or Path(self.first(*_KEY_FILE)).read_text()
        source = _source_of(Credentials.from_service_account_info(json.loads(key)))
        return dict(source().keys)["token"]


def _source_of(found: Any) -> Source:
    from google.auth.credentials import with_scopes_if_required
    from google.auth.transport.requests import Request

    credentials = with_scopes_if_required(found, _SCOPES)
    request = functools.partial(Request(), timeout=_TIMEOUT)

    def source() -> Access:
        if not credentials.valid:  # That ends a few minutes before the token does.
            credentials.refresh(request)
        return Access(keys=(("token", credentials.token),))

    return source
