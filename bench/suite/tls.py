"""An SSL listener for the load, the same on every broker, with a certificate that lasts a day."""

from pathlib import Path

from launcher.system import run

VERSION, CIPHER = "TLSv1.3", "TLS_AES_256_GCM_SHA384"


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
        self.broker_settings = {"ssl.keystore.type": "PEM", "ssl.keystore.location": keystore}
        # The client offers one version and one cipher, so no broker can choose another.
        self.client_file = home / "client.properties"
        self.client_file.write_text(
            f"security.protocol=SSL\nssl.truststore.type=PEM\nssl.truststore.location={certificate}\n"
            f"ssl.enabled.protocols={VERSION}\nssl.cipher.suites={CIPHER}\n"
        )
