"""A publisher's address: where it listens, and the secret that it asks for."""

from __future__ import annotations

import re
import secrets

import attrs

_SECRET_BYTES = 16
_FORM = re.compile(
    r"reshard://(?:\[(?P<v6>[\w:.%]+)\]|(?P<host>[\w.-]+)):(?P<port>\d{1,5})"
    rf"/(?P<secret>[0-9a-f]{{{2 * _SECRET_BYTES}}})/?",
    re.ASCII | re.IGNORECASE,
)
_WRAPPING = " \t\r\n\ufeff\u00a0\u200b\"'`<>\u2018\u2019\u201c\u201d"
"""What shells, editors and chat programs put around text that is pasted."""


@attrs.frozen
class Endpoint:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@attrs.frozen
class Address:
    """Only `text` shows the secret.

    >>> parsed_address(f' "reshard://[::1]:80/{"0" * 32}"')
    Address(endpoint=Endpoint(host='::1', port=80))
    """

    endpoint: Endpoint
    secret: str = attrs.field(repr=False)

    @property
    def text(self) -> str:
        return f"reshard://{self.endpoint}/{self.secret}"


def new_secret() -> str:
    return secrets.token_hex(_SECRET_BYTES)


def parsed_address(text: object) -> Address:
    """Read an address. An error never repeats the text, which may hold most of a secret."""
    if not isinstance(text, str):
        raise TypeError(
            f"The address is the text in publisher.address, got a {type(text).__name__}."
        )
    found = _FORM.fullmatch(text.strip(_WRAPPING))
    if not found or not 0 < int(found["port"]) < 1 << 16:
        raise ValueError(
            "This is not a publisher's address. Pass all of publisher.address, which reads "
            f"reshard://HOST:PORT/SECRET with a secret of {2 * _SECRET_BYTES} hex digits."
        )
    endpoint = Endpoint(found["v6"] or found["host"], int(found["port"]))
    return Address(endpoint, found["secret"].lower())
