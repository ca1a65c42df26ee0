"""Remote calls and downloads, with timeouts and bounded retries."""

from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pooch
import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from dialoc import files, work
from dialoc.errors import DialocError

RETRIES = 4
BACKOFF_SECONDS = 0.5
TIMEOUT_SECONDS = 120
_LONGEST_WAIT_SECONDS = 120
_CHUNK = 2**18


class NotFound(DialocError):
    """The server has no such file."""


def public(url: str) -> str:
    """The address without the parts that can hold a secret."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()


def endpoint(url: str, path: str, given: str | None = None) -> str:
    """`path` under a server's address, whose query is kept. The address may already end in `given`, or in `path`."""
    parts = urlsplit(url)
    return parts._replace(path=parts.path.rstrip("/").removesuffix(given or path) + path).geturl()


def request(method: str, url: str, *, timeout: float = TIMEOUT_SECONDS, **options: Any) -> requests.Response:
    """The last response, whatever its status, after any retries."""
    if not url.startswith(("http://", "https://")):
        raise DialocError("A server's address must start with http:// or https://.")
    retry = Retry(
        total=RETRIES,
        backoff_factor=BACKOFF_SECONDS,
        status_forcelist=(408, 429, 500, 502, 503, 504),
        allowed_methods=None,
        raise_on_status=False,
        retry_after_max=_LONGEST_WAIT_SECONDS,
    )
    session = requests.Session()
    session.mount(f"{urlsplit(url).scheme}://", HTTPAdapter(max_retries=retry))
    try:
        return session.request(method, url, timeout=timeout, **options)
    except requests.RequestException as error:
        cause = f"no answer in {timeout:g} s" if "timed out" in str(error) else type(error).__name__
        raise DialocError(f"Cannot reach {public(url)} ({cause}). Check the address and the network.") from None


def _excerpt(text: str, secret: str) -> str:
    return " ".join((text.replace(secret, "***") if secret else text).split())[:200]


def reason(response: requests.Response, secret: str = "") -> str:
    """What a server says of its refusal."""
    try:
        return _excerpt(response.json()["error"]["message"], secret)
    except (ValueError, LookupError, TypeError, AttributeError):
        return _excerpt(response.text, secret)


def answer(response: requests.Response, *path: str | int, secret: str = "") -> Any:
    """The value at `path` in a JSON response."""
    excerpt = _excerpt(response.text, secret)
    if not response.ok:
        raise DialocError(f"{public(response.url)} answered {response.status_code}: {excerpt}")
    try:
        value = response.json()
        for step in path:
            value = value[step]
    except (ValueError, LookupError, TypeError):
        raise DialocError(f"{public(response.url)} gave an answer of the wrong form: {excerpt!r}") from None
    return value


def _fetch(url: str, target: str, _: object) -> None:
    with request("GET", url, stream=True, headers={"Accept-Encoding": "identity"}) as response:
        if not response.ok:
            error = NotFound if response.status_code == 404 else DialocError
            raise error(f"{public(url)} answered {response.status_code}.")
        size = int(response.headers.get("Content-Length", 0))
        files.check_size(public(url), size)
        chunks = response.iter_content(_CHUNK)
        with Path(target).open("wb") as file:
            for _ in work.track(f"Downloading {Path(urlsplit(url).path).name}", range(size // _CHUNK)):
                file.write(next(chunks, b""))
            for chunk in chunks:
                file.write(chunk)
                files.check_size(public(url), file.tell())


def download(url: str, sha256: str | None = None) -> Path:
    """The cached file, fetched first if it is missing or fails its checksum."""
    pooch.get_logger().setLevel("WARNING")
    try:
        return Path(pooch.retrieve(url, sha256, path=files.cache_folder("downloads"), downloader=_fetch))
    except requests.RequestException as error:
        raise DialocError(f"The download of {public(url)} broke off ({type(error).__name__}). Try again.") from None
    except ValueError as error:
        raise DialocError(f"{public(url)} does not match its checksum, so it was discarded.") from error
