"""Who may talk to whom. Workers run the code that they are sent, so only loopback goes without mutual TLS."""

from __future__ import annotations

import ipaddress
import os
from dataclasses import dataclass
from pathlib import Path

from distributed import Security
from distributed.comm.addressing import parse_host_port, unparse_host_port

from tilewright.errors import InputError
from tilewright.tuning.cluster.certificates import AUTHORITY, files_of

DEFAULT_PORT = 8786


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    port: int

    @staticmethod
    def parse(text: str, scheme: str = "tcp", port: int = DEFAULT_PORT) -> Address:
        """`scheme` and `port` serve if the text has none."""
        given, _, location = text.rpartition("://")
        try:
            address = Address(given or scheme, *parse_host_port(location, port))
            if address.scheme in ("tcp", "tls") and address.host and 0 <= address.port < 1 << 16:
                return address
        except ValueError:
            pass
        raise InputError(f"an address must look like tls://HOST:PORT or tcp://HOST:PORT, but is {text!r}")

    def __str__(self) -> str:
        return f"{self.scheme}://{unparse_host_port(self.host, self.port)}"

    @property
    def is_loopback(self) -> bool:
        """No name is looked up: it could stand for another host by the time of connecting."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"


@dataclass(frozen=True)
class Access:
    tls: str | os.PathLike[str] | None = None  # the folder of certificates, if not those of Dask's configuration
    insecure: bool = False

    def scheduler(self, text: str) -> Address:
        address = Address.parse(text, "tcp" if self.tls is None else "tls")
        if self.tls is not None and address.scheme != "tls":
            raise InputError(f"certificates are given, so the address must start with tls://, but is {text!r}")
        return self.allowed(address)

    def allowed(self, address: Address) -> Address:
        if address.scheme != "tls" and not address.is_loopback and self.insecure is not True:
            raise InputError(
                f"{address} is not on loopback, and workers run whatever they are sent, so it needs mutual TLS: "
                "run `tilewright certificates FOLDER`, and give that folder to --tls (tls= in Python). "
                "On a network where you trust everyone, --insecure (insecure=True) does without"
            )
        return address

    def security(self, scheduler: Address, role: str) -> Security:
        """For a "client" or a "worker"."""
        if scheduler.scheme != "tls":
            return Security()
        paths: dict[str, Path] = {}
        if self.tls is not None:
            folder = Path(self.tls).expanduser()
            certificate, key = files_of(folder, role)
            paths = {"tls_ca_file": folder / AUTHORITY, f"tls_{role}_cert": certificate, f"tls_{role}_key": key}
        if missing := [path for path in paths.values() if not path.is_file()]:
            raise InputError(f"there is no {missing[0]}: `tilewright certificates` writes it")
        security = Security(require_encryption=True, **{name: str(path) for name, path in paths.items()})
        try:
            context = security.get_connection_args(role)["ssl_context"]
        except OSError as error:
            raise InputError(f"cannot use the certificates in {self.tls or 'the settings of Dask'}: {error}") from None
        if context is None:
            raise InputError(f"{scheduler} needs a certificate: give its folder to --tls (tls= in Python)")
        return security
