"""What differs between S3, GCS and Azure. A cloud's own library is imported only when needed."""

from tokenfeed._fetcher.clouds.aws import Aws
from tokenfeed._fetcher.clouds.azure import Azure
from tokenfeed._fetcher.clouds.cloud import Cloud
from tokenfeed._fetcher.clouds.google import Google

CLOUDS: dict[str, type[Cloud]] = {"s3": Aws, "gs": Google, "az": Azure}
