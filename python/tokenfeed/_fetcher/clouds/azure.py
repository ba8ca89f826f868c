"""Azure Blob Storage, with azure-identity's chain of credentials."""

import os
import time
from types import SimpleNamespace
from typing import Any

from tokenfeed._fetcher.clouds.cloud import Cloud
from tokenfeed._fetcher.clouds.login import Access, Source
from tokenfeed._fetcher.messages import Entry, Failure

_SHARED_KEY = ("account_key", "access_key", "master_key")
_SAS = ("sas_key", "sas_token")
# With any of these, obstore gets the keys by itself.
_KEYS = (
    *_SHARED_KEY,
    *_SAS,
    *("token", "bearer_token", "skip_signature", "credential_provider", "use_emulator"),
    *("client_secret", "federated_token_file", "use_azure_cli", "credential_type"),
    *("msi_endpoint", "identity_endpoint", "object_id", "msi_resource_id", "fabric_session_token"),
)
_SCOPE = "https://storage.azure.com/.default"
# In seconds. `az` renews a token only in its last five minutes, and is slow on a busy machine.
_MARGIN, _TIMEOUT_OF_AZ = 120, 60


class Azure(Cloud):
    scheme, prefix = "az", "AZURE_(STORAGE_)?"

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(options)
        if not self.first(*_KEYS):
            profile = f"{os.environ.get('AZURE_CONFIG_DIR', '~/.azure')}/azureProfile.json"
            self.use_login([profile], self.first("client_id"))

    @staticmethod
    def start(*arguments: Any) -> Source:
        from azure.identity import DefaultAzureCredential

        [client_id] = arguments
        chain = DefaultAzureCredential(
            managed_identity_client_id=client_id, process_timeout=_TIMEOUT_OF_AZ
        )
        token = chain.get_token(_SCOPE)

        def source() -> Access:
            nonlocal token
            if token.expires_on < time.time() + _MARGIN:
                token = chain.get_token(_SCOPE)
            return Access(keys=(("token", token.token),))

        return source

    def access(self, bucket: str) -> Access:
        if "@" in bucket or self.first("account_name", "use_emulator"):
            return super().access(bucket)
        if account := self.first("account"):  # The name that `az` reads.
            return super().access(bucket)._replace(settings=(("account_name", account),))
        raise Failure(
            "no storage account is named. Set AZURE_STORAGE_ACCOUNT, or write the URL like "
            "az://container@account.blob.core.windows.net/folder.",
            "options",
        )

    def listing(self, bucket: str, prefix: str, access: Access) -> dict[str, Entry | None]:
        from azure.core.credentials import AccessToken
        from azure.storage.blob import BlobPrefix, ContainerClient

        container, _, host = bucket.partition("@")
        account = host.partition(".")[0] or self.first("account_name", "account")
        credential: Any = None
        if key := self.first(*_SHARED_KEY):
            credential = {"account_name": account, "account_key": key}
        elif not self.first("skip_signature") and not (credential := self.first(*_SAS)):
            token = AccessToken(self._token(access), int(time.time()) + 3600)
            credential = SimpleNamespace(get_token=lambda *_, **__: token)
        if self.first("use_emulator") and not self.first("endpoint"):
            raise Failure("a name in this folder is no path. Remove it, or give the endpoint.")
        endpoint = self.first("endpoint") or f"https://{account}.blob.core.windows.net"
        with ContainerClient(endpoint, container, credential, retry_total=0) as client:
            return {
                each.name: None
                if isinstance(each, BlobPrefix)
                else Entry.of(each.size, each.etag, each.last_modified)
                for each in client.walk_blobs(prefix)
            }

    def _token(self, access: Access) -> Any:
        if provider := self.first("credential_provider"):
            return provider()["token"]
        given = dict(access.keys).get("token") or self.first("token", "bearer_token")
        return given or dict(self.start(self.first("client_id"))().keys)["token"]
