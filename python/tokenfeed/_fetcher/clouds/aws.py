# mypy: disable-error-code="import-untyped"
"""S3, with botocore's chain of credentials and the settings of the user's profile."""

import os
from pathlib import Path
from typing import Any

from tokenfeed._fetcher.clouds.cloud import Cloud
from tokenfeed._fetcher.clouds.login import Access, Source
from tokenfeed._fetcher.failures import NoLoginError
from tokenfeed._fetcher.messages import Entry, Failure

_KEYS = ("access_key_id", "secret_access_key", "skip_signature", "credential_provider")
# As variables, botocore reads these too. As options, only obstore can.
_ROLES = (
    "web_identity_token_file",
    "container_credentials_relative_uri",
    "container_credentials_full_uri",
)
_ENDPOINT = ("endpoint_url_s3", "endpoint", "endpoint_url")
_REGION = ("region", "default_region")
_AMAZON = "https://s3.amazonaws.com"
# Hidden from obstore, which would prefer it even to the endpoint in storage_options.
_S3_ENDPOINT = os.environ.pop("AWS_ENDPOINT_URL_S3", None)


class Aws(Cloud):
    scheme, prefix = "s3", "AWS_"

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(options)
        self.given |= {"endpoint_url_s3": _S3_ENDPOINT} if _S3_ENDPOINT else {}
        self._regions: dict[str, str] = {}  # Of the buckets that are not in the given one.
        if any(name in self.options and name in self.given for name in (*_KEYS, *_ROLES)):
            return
        config = os.environ.get("AWS_CONFIG_FILE", "~/.aws/config")
        files = [config, os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")]
        needs_keys, needs_endpoint = not self.first(*_KEYS), not self.first(*_ENDPOINT)
        # Keys in the environment go to the profile's endpoint, as with the AWS tools.
        if needs_keys or (needs_endpoint and os.path.exists(os.path.expanduser(config))):
            region, metadata = self.first(*_REGION), self.first("metadata_endpoint")
            self.use_login(files, needs_keys, needs_endpoint, region, metadata)

    @staticmethod
    def start(*arguments: Any) -> Source:
        import botocore.config
        import botocore.session

        needs_keys, needs_endpoint, region, metadata = arguments
        session = botocore.session.Session()
        settings = {}
        if region:  # botocore doesn't read AWS_REGION.
            session.set_config_variable("region", region)
        else:
            settings["region"] = session.get_config_variable("region")
        if metadata:
            session.set_config_variable("ec2_metadata_service_endpoint", metadata)
        settings["ca_bundle"] = session.get_config_variable("ca_bundle")

        def endpoint(**more: bool) -> Any:
            config = botocore.config.Config(signature_version=botocore.UNSIGNED, **more)
            return session.create_client("s3", config=config).meta.endpoint_url

        if needs_endpoint and (own := endpoint()) != endpoint(ignore_configured_endpoint_urls=True):
            settings["endpoint"] = own
        found = tuple(pair for pair in settings.items() if pair[1])
        if not needs_keys:
            return lambda: Access(found)
        if (credentials := session.get_credentials()) is None:
            raise NoLoginError
        names = ("access_key_id", "secret_access_key", "token")
        return lambda: Access(
            found, tuple(zip(names, credentials.get_frozen_credentials(), strict=False))
        )

    def access(self, bucket: str) -> Access:
        settings, keys = super().access(bucket)
        if region := self._regions.get(bucket):
            settings = tuple((dict(settings) | {"region": region}).items())
        return Access(settings, keys)

    def arguments(self, access: Access) -> dict[str, Any]:
        arguments = super().arguments(access)
        if _S3_ENDPOINT and not self.options.keys() & _ENDPOINT:
            arguments["endpoint"] = _S3_ENDPOINT
        if bundle := arguments.pop("ca_bundle", self.first("ca_bundle")):
            try:
                certificates = Path(bundle).expanduser().read_bytes()
            except OSError as error:
                raise Failure(
                    f"the certificates in {bundle} can't be read ({error.strerror}). Correct "
                    "AWS_CA_BUNDLE, or the profile's ca_bundle.",
                    "options",
                ) from None
            arguments["client_options"] = {"root_certificate": certificates}
        return arguments

    def learn_from(self, failure: Failure, bucket: str, used: Access) -> None:
        super().learn_from(failure, bucket, used)
        if failure.kind == "region" and not self.options.keys() & _REGION:
            import requests

            # S3 names a bucket's region to anyone, even in a refusal.
            settings = self.given | dict(used.settings)
            endpoint = self.first(*_ENDPOINT) or settings.get("endpoint") or _AMAZON
            answer = requests.head(
                f"{endpoint.rstrip('/')}/{bucket}", timeout=20, verify=settings.get("ca_bundle")
            )
            if region := answer.headers.get("x-amz-bucket-region"):
                self._regions[bucket] = region

    def listing(self, bucket: str, prefix: str, access: Access) -> dict[str, Entry | None]:
        settings, keys = dict(access.settings), dict(access.keys)
        if provider := self.first("credential_provider"):
            keys = provider()
        key = keys.get("access_key_id") or self.first("access_key_id")
        client = botocore_client(
            is_signed=bool(key) and not self.first("skip_signature"),
            endpoint_url=settings.get("endpoint") or self.first(*_ENDPOINT),
            region_name=settings.get("region") or self.first(*_REGION),
            aws_access_key_id=key,
            aws_secret_access_key=keys.get("secret_access_key") or self.first("secret_access_key"),
            aws_session_token=keys.get("token") if keys else self.first("session_token", "token"),
        )
        payer = {"RequestPayer": "requester"} if self.first("request_payer") else {}
        return listing_by(client, Bucket=bucket, Prefix=prefix, **payer)


def botocore_client(is_signed: bool, **arguments: Any) -> Any:
    """It makes single attempts, and never looks for keys."""
    import botocore.config
    import botocore.session

    config = botocore.config.Config(
        signature_version="s3v4" if is_signed else botocore.UNSIGNED,
        ignore_configured_endpoint_urls=True,
        retries={"total_max_attempts": 1},
        connect_timeout=5,
        read_timeout=20,
    )
    return botocore.session.Session().create_client("s3", config=config, **arguments)


def listing_by(client: Any, **arguments: Any) -> dict[str, Entry | None]:
    names: dict[str, Entry | None] = {}
    for page in client.get_paginator("list_objects_v2").paginate(Delimiter="/", **arguments):
        names |= {folder["Prefix"]: None for folder in page.get("CommonPrefixes", ())}
        for each in page.get("Contents", ()):
            names[each["Key"]] = Entry.of(each["Size"], each.get("ETag"), each["LastModified"])
    return names
