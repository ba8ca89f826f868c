"""A loopback server that hands out keys, as the clouds' token and metadata services do."""

import datetime
import ipaddress
import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa


class LoginServer(ThreadingHTTPServer):
    """The keys are "key-1", "key-2" and so on. `fault(path)` may return a status and a body."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.endpoint = f"{'https' if tls else 'http'}://{self.host}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.issued = []  # For each key, the path, the headers and the body that asked for it.
        self.lifetime = 3600
        self.fault = lambda path: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    @property
    def newest(self):
        return f"key-{len(self.issued)}"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        path = urlsplit(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        status, answer = self.server.fault(path) or (200, self.answer(path, body))
        text = answer if isinstance(answer, str) else json.dumps(answer)
        self.send_response(status)
        self.send_header("Content-Type", "text/plain" if text is answer else "application/json")
        self.send_header("Content-Length", len(text))
        self.send_header("Metadata-Flavor", "Google")
        self.end_headers()
        self.wfile.write(text.encode())

    do_POST = do_PUT = do_GET

    def answer(self, path, body):
        if self.command == "GET" and path.endswith(("/", "project-id", "domain")):
            is_account = path.endswith("/default/")
            return {"email": "me@p.iam.gserviceaccount.com"} if is_account else "name"
        if path == "/latest/api/token":
            return "of-a-session"
        self.server.issued.append((path, str(self.headers), body))
        key, end = self.server.newest, int(time.time()) + self.server.lifetime
        when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(end))
        aws = dict(AccessKeyId=key, SecretAccessKey="hidden", Expiration=when)
        if body.startswith("Action=AssumeRole"):
            action = body.removeprefix("Action=").partition("&")[0]
            fields = "".join(f"<{k}>{v}</{k}>" for k, v in (aws | {"SessionToken": "s"}).items())
            return f"<R><{action}Result><Credentials>{fields}</Credentials></{action}Result></R>"
        if path == "/federation/credentials":
            keys = dict(accessKeyId=key, secretAccessKey="hidden", sessionToken="s")
            return {"roleCredentials": keys | {"expiration": 1000 * end}}
        if path.startswith(("/latest/", "/container")):
            return aws | {"Code": "Success", "Token": "s"}
        if path.endswith(":generateAccessToken"):
            return {"accessToken": key, "expireTime": when}
        lifetime = self.server.lifetime
        return dict(access_token=key, expires_in=lifetime, token_type="Bearer", resource="storage")


def private_key():
    key = rsa.generate_private_key(65537, 2048)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key, key.private_bytes(*form, serialization.NoEncryption()).decode()


def own_certificate(path):
    """Writes a certificate for 127.0.0.1 that nobody trusts, and gives a server's TLS context."""
    (key, text), now = private_key(), datetime.datetime.now(datetime.timezone.utc)
    name, day = x509.Name.from_rfc4514_string("CN=loopback"), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    (key_path := path.with_suffix(".key")).write_text(text)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(path, key_path)
    return context
