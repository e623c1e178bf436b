"""Who may reach the server: API keys, browsers' origins, and TLS."""

import hashlib
import hmac
import re
import ssl
from collections.abc import Iterable, Mapping

from dsv4jax.server.errors import ApiError

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+")
_PREFLIGHT_MAX_AGE_S = 600


class ApiKeys:
    """The keys that open the server. With none, it is open to all."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def check(self, headers: Mapping[str, str]) -> None:
        """Raises a 401 unless `Authorization: Bearer` or `x-api-key` holds one of the keys."""
        if not self._digests:
            return
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        bearer = token if scheme.lower() == "bearer" else ""
        offered = [_digest(key) for key in (bearer, headers.get("x-api-key", "")) if key]
        if not any(hmac.compare_digest(given, known) for given in offered for known in self._digests):
            raise ApiError(401, "The API key is missing or wrong")


def keys_from(environment: Mapping[str, str]) -> list[str]:
    """Returns the API key that the environment sets, if any.

    vLLM's variable counts too, or a deployment that changes only the program's name would lose its key.
    """
    if "DSV4JAX_API_KEY" in environment:
        return [environment["DSV4JAX_API_KEY"]]
    return [environment["VLLM_API_KEY"]] if environment.get("VLLM_API_KEY") else []  # to vLLM, empty means unset


def _digest(key: str) -> bytes:
    """Keys are compared by digest, so that the time taken does not tell their length either."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


class Cors:
    """The origins whose pages may call the server from a browser. `*` stands for all."""

    def __init__(self, origins: Iterable[str]) -> None:
        self._origins = {origin.lower() for origin in origins}
        for origin in self._origins:
            if not _ORIGIN.fullmatch(origin):
                raise ValueError(f"an origin must be * or scheme://host[:port], with no path, not {origin!r}")

    def is_preflight(self, method: str, headers: Mapping[str, str]) -> bool:
        """Says whether a page that is allowed asks for permission. Browsers send no key with that question."""
        return method == "OPTIONS" and "Access-Control-Request-Method" in headers and self._allows(headers)

    def response_headers(self, method: str, headers: Mapping[str, str]) -> dict[str, str]:
        """Returns the headers to add to the response, given those of the request."""
        if not self._origins:
            return {}
        added = {"Vary": "Origin"}
        if self._allows(headers):
            added["Access-Control-Allow-Origin"] = "*" if "*" in self._origins else headers["Origin"]
            added["Access-Control-Expose-Headers"] = "X-Request-Id, Request-Id, Retry-After"
        if self.is_preflight(method, headers):
            added["Access-Control-Allow-Methods"] = "GET, POST"
            # The SDKs send many headers of their own, and `*` would not cover Authorization.
            wanted = headers.get("Access-Control-Request-Headers", "")
            added["Access-Control-Allow-Headers"] = wanted if wanted.isascii() else ""
            added["Access-Control-Max-Age"] = str(_PREFLIGHT_MAX_AGE_S)
        return added

    def _allows(self, headers: Mapping[str, str]) -> bool:
        return "Origin" in headers and ("*" in self._origins or headers["Origin"] in self._origins)


def tls_context(certfile: str, keyfile: str | None) -> ssl.SSLContext:
    """Loads a PEM certificate chain and its unencrypted key, which may be in the same file."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certfile, keyfile, password="")  # without a password, OpenSSL would prompt for one
    except OSError as error:
        raise ValueError(
            f"cannot load the certificate {certfile} with the key {keyfile or certfile}: {error}"
        ) from None
    return context
