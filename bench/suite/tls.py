"""An SSL listener for the load, the same on every broker, with a certificate that lasts a day.

A token for OAUTHBEARER lasts as long.
"""

import base64
import json
import time
from pathlib import Path

from launcher.system import run

VERSION, CIPHER = "TLSv1.3", "TLS_AES_256_GCM_SHA384"


def encoded(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def issue_token(jwks: Path) -> str:
    """Also writes the key set that verifies it."""
    key, text, signature = (jwks.with_suffix(end) for end in (".key", ".txt", ".sig"))
    run("openssl", "genrsa", "-out", key, "2048")
    modulus = bytes.fromhex(run("openssl", "rsa", "-in", key, "-noout", "-modulus").split("=")[1])
    public = {"kty": "RSA", "kid": "1", "n": encoded(modulus), "e": "AQAB"}
    jwks.write_text(json.dumps({"keys": [public]}))
    now = int(time.time())
    claims = {"iss": "bench", "aud": "bench", "sub": "load", "iat": now, "exp": now + 86_400}
    parts = [{"alg": "RS256", "kid": "1"}, claims]
    text.write_text(".".join(encoded(json.dumps(part).encode()) for part in parts))
    run("openssl", "dgst", "-sha256", "-sign", key, "-out", signature, text)
    return f"{text.read_text()}.{encoded(signature.read_bytes())}"


class Tls:
    def __init__(self, home: Path) -> None:
        key, certificate, keystore = (home / name for name in ("tls.key", "tls.crt", "tls.pem"))
        run(
            *["openssl", "req", "-x509", "-days", "1", "-nodes", "-subj", "/CN=broker"],
            *["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"],
            *["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"],
            *["-keyout", key, "-out", certificate],
        )
        keystore.write_text(key.read_text() + certificate.read_text())
        self.certificate = certificate
        self.token, self.jwks_url = issue_token(home / "jwks.json"), f"file:{home}/jwks.json"
        self.broker_settings = {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": keystore,
            "sasl.enabled.mechanisms": "SCRAM-SHA-256,OAUTHBEARER",
            "sasl.oauthbearer.jwks.endpoint.url": self.jwks_url,
            "sasl.oauthbearer.expected.issuer": "bench",
            "sasl.oauthbearer.expected.audience": "bench",
        }
        # The client offers one version and one cipher, so no broker can choose another.
        self.client_file = home / "client.properties"
        self.client_file.write_text(
            f"security.protocol=SSL\nssl.truststore.type=PEM\nssl.truststore.location={certificate}\n"
            f"ssl.enabled.protocols={VERSION}\nssl.cipher.suites={CIPHER}\n"
        )
