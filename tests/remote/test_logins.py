"""What each cloud's login command leaves behind is enough to read its buckets."""

import hashlib
import json
import re
import time
from pathlib import Path

import pytest

from support import shards
from support.helpers import cli
from support.login_server import LoginServer, own_certificate, private_key
from support.object_server import KEY, TOKEN, ObjectServer
from tokenfeed import ConfigError, Corpus, ShardError

AT_ONCE = {"retry_config": {"max_retries": 0}}
ADC = ".config/gcloud/application_default_credentials.json"
USER = dict(type="authorized_user", client_id="a", client_secret="hidden", refresh_token="hidden")
IMPERSONATE = "/v1/projects/-/serviceAccounts/me@p.iam.gserviceaccount.com:generateAccessToken"
ROLE = "role_arn = arn:aws:iam::123456789012:role/reader\n"
KEYS = "aws_access_key_id = {}\naws_secret_access_key = hidden\n"
SSO = """[default]
sso_session = work
sso_account_id = 123456789012
sso_role_name = reader
[sso-session work]
sso_start_url = https://127.0.0.1:9/start
sso_region = us-east-1
"""


class Machine:
    """An empty home, no keys and no programs. Every address of every cloud is on loopback."""

    def __init__(self, server, logins, home, monkeypatch):
        self.server, self.logins, self.home, self._patch = server, logins, home, monkeypatch
        self.set(
            HOME=home,
            PATH=home / "bin",
            HF_HOME=home / "hub",
            AWS_ENDPOINT=server.endpoint,
            AWS_METADATA_ENDPOINT=None,
            AWS_EC2_METADATA_SERVICE_ENDPOINT=logins.endpoint,
            AWS_ENDPOINT_URL_STS=logins.endpoint,
            AWS_ENDPOINT_URL_SSO=logins.endpoint,
            GOOGLE_BASE_URL=server.endpoint,
            GCE_METADATA_HOST=logins.host,
            GCE_METADATA_IP=logins.host,
            AZURE_STORAGE_ENDPOINT=f"{server.endpoint}/account",
            AZURE_POD_IDENTITY_AUTHORITY_HOST=logins.endpoint,
        )
        self.set(AWS_ACCESS_KEY_ID=None, AWS_SECRET_ACCESS_KEY=None, GOOGLE_SKIP_SIGNATURE=None)
        self.set(AWS_CONFIG_FILE=None, AWS_SHARED_CREDENTIALS_FILE=None, CLOUDSDK_CONFIG=None)
        self.set(AZURE_STORAGE_ACCOUNT_KEY=None, AZURE_CONFIG_DIR=None)

    def set(self, **variables):
        for name, value in variables.items():
            if value is None:
                self._patch.delenv(name, raising=False)
            else:
                self._patch.setenv(name, str(value))

    def write(self, name, content):
        (path := self.home / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        path.chmod(0o700)
        return path

    def at_start_of_fetcher(self, code):
        self.set(PYTHONPATH=self.write("site/sitecustomize.py", code).parent)

    def aws_sso_login(self, expires="2999-01-01T00:00:00Z"):
        self.write(".aws/config", SSO)
        name = hashlib.sha1(b"work").hexdigest()
        self.write(f".aws/sso/cache/{name}.json", dict(accessToken="of-sso", expiresAt=expires))

    def gcloud_login(self, content=USER):
        self.write(ADC, content)
        # No variable or file sets the address at which a user's login is renewed.
        self.at_start_of_fetcher(
            "from google.oauth2 import credentials\n"
            f"credentials._GOOGLE_OAUTH2_TOKEN_ENDPOINT = '{self.logins.endpoint}/token'"
        )

    def az_login(self, key="of-az", lifetime=3600, error=None):
        answer = json.dumps({"accessToken": key, "expires_on": int(time.time()) + lifetime})
        line = f"echo '{error}' >&2; exit 1" if error else f"echo '{answer}'"
        self.write("bin/az", f'#!/bin/sh\necho "$@" >> {self.home}/calls\n{line}\n')
        self.logins.fault = lambda path: (400, {"error": "invalid_request"})  # No managed identity.

    def accept_only(self, key):
        self.server.fault = lambda request: 403 * (key_in(request) != key)

    def key_for(self, url, **options):
        """Reads the URL's tokens, and gives the one key that was used."""
        self.server.requests.clear()
        assert Corpus(url, **options).tokens(0, 2).tolist() == [5, 6]
        [key] = set(map(key_in, self.server.requests))
        return key

    @property
    def region(self):
        return self.server.requests[-1].headers["authorization"].split("/")[2]


def key_in(request):
    found = re.search(r"(?:Bearer |Credential=)([^/]+)", request.headers.get("authorization", ""))
    return found and found[1]


@pytest.fixture
def machine(server, tmp_path, tmp_path_factory, monkeypatch, capfd):
    shards.llmc(tmp_path / "a.bin", [5, 6])
    yield Machine(server, logins := LoginServer(), tmp_path_factory.mktemp("home"), monkeypatch)
    logins.close()
    assert re.fullmatch("(tokenfeed: .*still trying.*\n)*", capfd.readouterr().err)


@pytest.fixture
def folders(tmp_path):
    for i in range(40):
        (tmp_path / f"d{i}").mkdir()
        shards.llmc(tmp_path / f"d{i}/a.bin", [5, 6])
    return [f"bucket/d{i}" for i in range(40)]


def test_aws_configure_and_keys_that_are_renewed_on_disk(machine):
    machine.write(".aws/credentials", "[default]\n" + KEYS.format("first"))
    machine.write(".aws/config", "[default]\nregion = eu-west-3")
    assert (machine.key_for("s3://bucket/a.bin"), machine.region) == ("first", "eu-west-3")
    running = Corpus("s3://bucket/a.bin")
    for key in ("second", "and-third"):
        machine.write(".aws/credentials", "[default]\n" + KEYS.format(key))
        machine.accept_only(key)
        assert running.tokens(0, 2).tolist() == [5, 6]
    machine.server.fault = lambda request: None
    machine.write(".aws/credentials", "[default]\n" + KEYS.format("fourth"))
    assert machine.key_for("s3://bucket/a.bin") == "fourth"


def test_a_running_job_waits_for_expired_keys_to_be_renewed_on_disk(machine):
    machine.write(".aws/credentials", "[default]\n" + KEYS.format("first"))
    running, expired = Corpus("s3://bucket/a.bin"), (400, {}, "ExpiredToken")
    machine.server.fault = lambda request: expired
    with pytest.raises(ShardError, match=r"the login has expired. Run `aws configure`"):
        Corpus("s3://bucket/a.bin", storage_options=AT_ONCE)
    with pytest.raises(ShardError, match="permission is denied"):  # Nothing can renew these.
        Corpus("s3://bucket/a.bin", storage_options=machine.server.options())
    machine.server.requests.clear()

    def renew_late(request):
        if len(machine.server.requests) == 3:
            machine.write(".aws/credentials", "[default]\n" + KEYS.format("second"))
        return key_in(request) == "first" and expired

    machine.server.fault = renew_late
    assert running.tokens(0, 2).tolist() == [5, 6]


def test_the_endpoint_in_storage_options_overrides_every_variable(machine):
    machine.set(AWS_ENDPOINT="http://127.0.0.1:9", AWS_ENDPOINT_URL_S3=machine.server.endpoint)
    assert machine.key_for("s3://bucket/a.bin", storage_options=AT_ONCE) == "key-1"
    machine.set(AWS_ENDPOINT_URL_S3="http://127.0.0.1:9")
    options = machine.server.options() | AT_ONCE
    assert machine.key_for("s3://bucket/a.bin", storage_options=options) == KEY


def test_a_profiles_endpoint_and_the_variables_beside_it(machine, tmp_path):
    machine.server = server = ObjectServer(tmp_path, tls=own_certificate(machine.home / "ca.pem"))
    profile = f"[profile r2]\nendpoint_url = {server.endpoint}\nregion = auto\n{KEYS.format('r2')}"
    machine.write(".aws/config", profile)
    machine.set(AWS_ENDPOINT=None, AWS_PROFILE="r2", AWS_REGION="eu-west-1")
    with pytest.raises(ShardError, match="certificate is not trusted"):
        Corpus("s3://bucket/a.bin", storage_options=AT_ONCE)
    machine.write(".aws/config", f"{profile}ca_bundle = {machine.home}/ca.pem")
    assert (machine.key_for("s3://bucket/a.bin"), machine.region) == ("r2", "eu-west-1")
    machine.write(".aws/config", profile)
    machine.set(AWS_CA_BUNDLE=machine.home / "ca.pem", AWS_REGION=None)
    machine.set(AWS_ACCESS_KEY_ID="mine", AWS_SECRET_ACCESS_KEY="hidden")
    assert (machine.key_for("s3://bucket/a.bin"), machine.region) == ("mine", "auto")
    machine.set(AWS_CA_BUNDLE=machine.home / "none.pem")
    with pytest.raises(ConfigError, match=r"none\.pem can't be read.*AWS_CA_BUNDLE"):
        machine.key_for("s3://bucket/a.bin", storage_options=server.options())
    server.close()


def test_a_bucket_in_another_region_is_found(machine):
    machine.set(AWS_ACCESS_KEY_ID="mine", AWS_SECRET_ACCESS_KEY="hidden", AWS_REGION="us-west-2")
    moved = 301, {"x-amz-bucket-region": "eu-north-1"}
    machine.server.fault = lambda r: (
        "/eu-north-1/" not in r.headers.get("authorization", "") and moved
    )
    assert Corpus("s3://bucket/a.bin").tokens(0, 2).tolist() == [5, 6]


def test_aws_sso_login_once_for_all_folders_and_after_it_has_expired(machine, folders):
    machine.aws_sso_login(expires="2001-01-01T00:00:00Z")
    with pytest.raises(ShardError, match=r"^s3://.*the login has expired.*`aws sso login`"):
        Corpus("s3://bucket/a.bin", storage_options=AT_ONCE)
    machine.aws_sso_login()
    assert machine.key_for([f"s3://{folder}" for folder in folders]) == "key-1"
    assert machine.key_for("s3://bucket/a.bin", storage_options=AT_ONCE) == "key-1"
    [(_, headers, _)] = machine.logins.issued
    assert "of-sso" in headers


def test_a_throttled_fetch_of_a_role_is_tried_again(machine, folders):
    config = f"[default]\n{ROLE}source_profile = me\n[profile me]\n{KEYS.format('mine')}"
    machine.write(".aws/config", config)
    machine.set(AWS_REGION="eu-west-1", AWS_MAX_ATTEMPTS=1)  # botocore leaves the retry to us.
    faults = iter([(400, "<R><Error><Code>Throttling</Code></Error></R>")])
    machine.logins.fault = lambda path: next(faults, None)
    assert machine.key_for([f"s3://{folder}" for folder in folders]) == "key-1"
    assert len(machine.logins.issued) == 1


@pytest.mark.parametrize("kind", ["instance", "container", "web identity"])
def test_a_machines_role_and_keys_that_end_early(machine, kind):
    if kind == "container":
        machine.set(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{machine.logins.endpoint}/container")
    elif kind == "web identity":
        machine.set(AWS_WEB_IDENTITY_TOKEN_FILE=machine.write("jwt", "of-a-pod"))
        machine.set(AWS_ROLE_ARN=ROLE.split()[-1])
    corpus = Corpus("s3://bucket/a.bin")
    machine.accept_only("key-2")
    assert corpus.tokens(0, 2).tolist() == [5, 6]
    machine.accept_only("none")
    for _ in range(3):
        with pytest.raises(ShardError, match=r"permission is denied.*`aws configure`"):
            corpus.tokens(0, 2)
    paths = {"instance": "/latest/meta-data/iam/security-credentials/name", "web identity": "/"}
    assert [path for path, *_ in machine.logins.issued] == 2 * [paths.get(kind, "/container")]


def test_what_a_program_for_keys_prints_is_not_shown(machine):
    program = machine.write("bin/keys", "#!/bin/sh\nread line\necho hidden >&2\nexit 1")
    machine.write(".aws/config", f"[default]\ncredential_process = {program}")
    with pytest.raises(ShardError, match=r"gives no keys \(CredentialRetrievalError\)") as raised:
        Corpus("s3://bucket/a.bin", storage_options=AT_ONCE)
    assert "hidden" not in str(raised.value)


def test_gcloud_logins_of_every_kind(machine, folders):
    machine.logins = LoginServer(own_certificate(machine.home / "ca.pem"))  # IAM must be https.
    machine.set(REQUESTS_CA_BUNDLE=machine.home / "ca.pem")
    address, issued = machine.logins.endpoint, machine.logins.issued
    federated = {
        "type": "external_account",
        "audience": "//iam/projects/1/locations/global/workloadIdentityPools/a/providers/b",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{address}/sts",
        "credential_source": {"file": str(machine.write("jwt", "of-a-pod"))},
    }
    as_another = {"service_account_impersonation_url": address + IMPERSONATE}
    impersonated = dict(type="impersonated_service_account", source_credentials=USER, **as_another)
    account = dict(type="service_account", client_email="me@p", private_key=private_key()[1])
    for content, paths in [
        (USER, ["/token"]),
        (federated, ["/sts"]),
        (federated | as_another, ["/sts", IMPERSONATE]),
        (impersonated, ["/token", IMPERSONATE]),
        (account | {"token_uri": f"{address}/jwt"}, ["/jwt"]),
    ]:
        issued.clear()
        machine.gcloud_login(content)
        assert machine.key_for([f"gs://{folder}" for folder in folders]) == f"key-{len(paths)}"
        assert [path for path, *_ in issued] == paths
    machine.server.odd_names = ["/"]
    assert machine.key_for("gs://bucket/d0") == "key-1"
    machine.logins.close()


def test_a_running_job_waits_for_a_new_gcloud_login(machine):
    machine.gcloud_login()
    machine.logins.lifetime = 60  # So near its end that each request renews it.
    corpus = Corpus("gs://bucket/a.bin")
    expired = 400, {"error": "invalid_grant", "error_description": "hidden"}
    machine.logins.fault = lambda path: expired
    with pytest.raises(ShardError, match=r"login has expired. Run `gcloud auth application-d") as e:
        Corpus("gs://bucket/a.bin", storage_options=AT_ONCE)
    assert not re.search("hidden|AWS|aws", str(e.value))
    faults = iter([expired, expired])
    machine.logins.fault = lambda path: next(faults, None)
    assert corpus.tokens(0, 2).tolist() == [5, 6]
    assert key_in(machine.server.requests[-1]) == machine.logins.newest


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_a_machines_own_identity(machine, scheme):
    assert machine.key_for(f"{scheme}://bucket/a.bin") == "key-1"


def test_az_login(machine, folders):
    machine.az_login(error="ERROR: AADSTS700082: The refresh token has expired. hidden")
    machine.set(AZURE_STORAGE_ACCOUNT_NAME=None, AZURE_STORAGE_ACCOUNT="dummy")
    with pytest.raises(ShardError, match=r"the login has expired. Run `az login`"):
        Corpus("az://bucket/a.bin", storage_options=AT_ONCE)
    machine.az_login()
    (machine.home / "calls").unlink()
    assert machine.key_for([f"az://{folder}" for folder in folders]) == "of-az"
    [call] = (machine.home / "calls").read_text().splitlines()
    assert re.fullmatch("account get-access-token .* https://storage.azure.com", call)
    running = Corpus("az://bucket/a.bin")
    machine.az_login("renewed")
    machine.accept_only("renewed")
    assert running.tokens(0, 2).tolist() == [5, 6]


def test_an_azure_url_may_name_the_account_and_a_token_is_renewed_in_time(machine):
    machine.set(AZURE_STORAGE_ACCOUNT_NAME=None)
    with pytest.raises(ConfigError, match="Set AZURE_STORAGE_ACCOUNT, or"):
        Corpus("az://bucket/a.bin")
    machine.az_login("old", lifetime=60)
    assert machine.key_for(url := "az://bucket@dummy.blob.core.windows.net/a.bin") == "old"
    machine.az_login("new")
    assert machine.key_for(url) == "new"


def test_hf_auth_login(machine):
    machine.set(HF_ENDPOINT=machine.server.endpoint)
    assert machine.key_for("hf://datasets/org/public/a.bin") is None
    with pytest.raises(ShardError, match="Run `hf auth login`, or set HF_TOKEN"):
        Corpus("hf://datasets/org/repo/a.bin")
    machine.write("hub/token", TOKEN)
    assert Corpus("hf://datasets/org/repo/a.bin").tokens(0, 2).tolist() == [5, 6]
    machine.set(HF_HUB_OFFLINE=1)
    with pytest.raises(ConfigError, match="Unset HF_HUB_OFFLINE"):
        Corpus("hf://datasets/org/repo/a.bin")


@pytest.mark.parametrize(
    ("scheme", "command"),
    [("s3", "aws configure"), ("gs", "gcloud auth application-default login"), ("az", "az login")],
)
def test_without_a_login_the_advice_opens_a_public_bucket(machine, scheme, command):
    machine.logins.fault = lambda path: (400, {"error": "invalid_request"})
    machine.set(NO_GCE_CHECK="true")
    with pytest.raises(ShardError, match=f"no login was found. Run `{command}`") as raised:
        Corpus(f"{scheme}://bucket/a.bin", storage_options=AT_ONCE)
    machine.set(**{re.search(r"set (\w+)=true", str(raised.value))[1]: "true"})
    machine.server.fault = lambda request: 403 * ("authorization" in request.headers)
    cli("verify", f"{scheme}://bucket/a.bin")
    assert machine.server.requests


def test_keys_that_are_given_need_none_of_the_clouds_libraries(machine):
    machine.write(".aws/config", "[default]\nregion = eu-west-3")
    machine.set(AZURE_STORAGE_ACCOUNT_KEY="ZHVtbXk=")
    libraries = ["botocore", "google.auth", "azure.identity", "azure.storage.blob", "requests"]
    machine.at_start_of_fetcher(f"import sys\nsys.modules |= dict.fromkeys({libraries})")
    for scheme in ("s3", "gs", "az"):
        assert machine.server.corpus(Path("/a.bin"), scheme).num_tokens == 2
    with pytest.raises(ConfigError, match=r"needs botocore.*tokenfeed\[remote\]"):
        Corpus("s3://bucket/a.bin")
