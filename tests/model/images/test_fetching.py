"""Two servers on loopback share a port: one plays the internet, and one the operator's network.

Every name and address in a URL here leads to one of them, so a broken guard reaches nothing else.
"""

import asyncio
import shutil
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from urllib.parse import unquote

import pytest

from xinf.errors import InvalidRequestError, OverloadedError
from xinf.model.llm.chat import Chat, Image, Message
from xinf.model.llm.images import intake
from xinf.model.llm.images.fetching import Fetcher, FetchError, is_public

pytestmark = pytest.mark.anyio

INSIDE, OUTSIDE = "127.0.0.1", "127.0.0.2"


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers["Host"])
        route, _, rest = self.path[1:].partition("/")
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(route, 200))
        if route in ("to", "loop"):
            self.send_header("Location", unquote(rest) or self.path)
        if route == "huge":
            self.send_header("Content-Length", str(2**40))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(b"file")
            while route == "endless":
                self.wfile.write(bytes(2**16))
            if route == "stalled":
                self.rfile.read(1)

    def log_message(self, *_):
        pass


@contextmanager
def serving(address, port=0, tls=None):
    with ThreadingHTTPServer((address, port), Handler) as server:
        server.seen = []
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def inside():
    with serving(INSIDE) as server:
        yield server
        assert server.seen == []


@pytest.fixture
def outside(inside):
    with serving(OUTSIDE, inside.server_port) as server:
        server.url = f"http://{OUTSIDE}:{server.server_port}"
        yield server


def fetcher(*answers, **fields):
    """Only OUTSIDE counts as public. The name localhost gets each of the answers in turn."""
    left = list(answers)

    async def look_up(host):
        return [ip_address(each) for each in (left.pop(0) if host == "localhost" else [host])]

    return Fetcher(look_up, allows=lambda address: str(address) == OUTSIDE, **fields)


@pytest.mark.parametrize(
    "address",
    """0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 127.9.9.9 168.63.129.16 169.254.169.254 172.16.0.1
    192.0.0.192 192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1
    ::ffff:127.0.0.1 ::ffff:169.254.169.254 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1
    2001::1 2001:db8::1 2002:7f00:1:: fc00::1 fd00:ec2::254 fe80::1 fe80::1%eth0 fec0::1
    ff0e::1""".split(),
)
def test_an_address_off_the_public_internet_is_known_as_such(address):
    assert not is_public(ip_address(address))


@pytest.mark.parametrize("address", ["1.2.3.4", "::ffff:1.2.3.4", "64:ff9b::1.2.3.4", "2a00::1"])
def test_a_public_address_is_known_in_each_spelling(address):
    assert is_public(ip_address(address))


@pytest.mark.parametrize("host", [INSIDE, "localhost", "[::ffff:127.0.0.1]"])
async def test_by_default_loopback_is_refused(inside, host):
    with pytest.raises(FetchError, match="not a host on the public internet"):
        await Fetcher().fetch(f"http://{host}:{inside.server_port}/", 99)


async def test_the_address_that_was_checked_is_the_one_used_and_no_proxy(outside, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://{INSIDE}:{outside.server_port}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    host = f"localhost:{outside.server_port}"
    assert await fetcher([OUTSIDE], [INSIDE]).fetch(f"http://{host}/", 99) == b"file"
    assert outside.seen == [host]


@pytest.mark.parametrize(
    ("url", "answers"),
    [
        (f"http://{OUTSIDE}:PORT/to/http://{INSIDE}:PORT/", []),
        ("http://localhost:PORT/to/%2Fagain", [[OUTSIDE], [INSIDE]]),
        ("http://localhost:PORT/", [[OUTSIDE, INSIDE]]),
        ("http://localhost:PORT/", [[]]),
    ],
)
async def test_every_address_of_every_hop_is_checked(outside, url, answers):
    with pytest.raises(FetchError, match="not a host on the public internet"):
        await fetcher(*answers).fetch(url.replace("PORT", str(outside.server_port)), 99)


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("/loop", "redirects more than 3 times"),
        ("/to/file:///nowhere.png", "other than an http or https URL"),
        ("/missing", "status 404"),
        ("/huge", "more than the 99 bytes"),
        ("/endless", "more than the 99 bytes"),
        ("/\0", "not a valid URL"),
    ],
)
async def test_a_fetch_that_goes_wrong_says_how(outside, path, problem):
    with pytest.raises(FetchError, match=problem):
        await fetcher().fetch(outside.url + path, 99)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
async def test_a_certificate_is_checked_against_the_name_and_not_the_address(tmp_path):
    pem = tmp_path / "localhost.pem"
    making = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext"
    names = ["subjectAltName=DNS:localhost", "-keyout", pem, "-out", pem]
    subprocess.run([*making.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    trusting = {"authorities": lambda: ssl.create_default_context(cafile=pem)}
    with serving(OUTSIDE, tls=tls) as server:
        by_name, by_address = (f"https://{h}:{server.server_port}" for h in ("localhost", OUTSIDE))
        assert await fetcher([OUTSIDE], **trusting).fetch(by_name, 99) == b"file"
        for url, fields in ((by_address, trusting), (by_name, {})):
            with pytest.raises(FetchError, match="the connection failed"):
                await fetcher([OUTSIDE], **fields).fetch(url, 99)


async def take_in(*urls, door=None):
    images = (Image(url, f"image {n}") for n, url in enumerate(urls))
    chat = Chat((Message("user", "").with_parts(images),))
    door = door or intake.Intake("m", has_vision=True, fetcher=fetcher())
    return await door.run(chat, lambda chat: [image.source for image in chat.images])


async def test_fetching_is_the_operators_choice(outside, monkeypatch):
    monkeypatch.delenv("XINF_FETCH_IMAGES", raising=False)
    with pytest.raises(InvalidRequestError, match=r"^image 1: .*XINF_FETCH_IMAGES=1"):
        await take_in("data:,", outside.url)
    assert outside.seen == []

    monkeypatch.setenv("XINF_FETCH_IMAGES", "1")
    urls = ("data:,", outside.url, f"{outside.url}/to/%2Fother", outside.url)
    assert await take_in(*urls) == ["data:,", b"file", b"file", b"file"]
    assert len(outside.seen) == 3


async def test_no_file_of_the_servers_can_be_named(tmp_path, monkeypatch):
    monkeypatch.setenv("XINF_FETCH_IMAGES", "1")
    for url in (str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri(), "a.png", ""):
        with pytest.raises(InvalidRequestError, match="send a data URL"):
            await take_in(url)


async def test_a_requests_images_are_bounded_in_count_bytes_and_time(outside, monkeypatch):
    monkeypatch.setenv("XINF_FETCH_IMAGES", "1")
    with pytest.raises(InvalidRequestError, match=r"^image 64: .*64 images, and this has 65"):
        await take_in(*["data:,"] * 65)
    monkeypatch.setattr(intake, "MAX_FETCHED_BYTES", 7)
    with pytest.raises(InvalidRequestError, match=r"^image 1: .*more than the 3 bytes"):
        await take_in(f"{outside.url}/a", f"{outside.url}/b")
    monkeypatch.setattr(intake, "FETCH_SECONDS", 0.1)
    with pytest.raises(InvalidRequestError, match=r"took more than 0\.1 seconds"):
        await take_in(f"{outside.url}/stalled")


async def test_images_that_wait_hold_bounded_memory(monkeypatch):
    monkeypatch.setattr(intake, "MAX_WAITING_BYTES", 10)
    door = intake.Intake("m", has_vision=True)
    both = (take_in("data:,", door=door) for _ in range(2))
    first, second = await asyncio.gather(*both, return_exceptions=True)
    assert (first, type(second)) == (["data:,"], OverloadedError)
    assert await take_in("data:,", door=door) == ["data:,"]


async def test_a_model_whose_encoder_cannot_be_used_says_why():
    door = intake.Intake("m", has_vision=False, why_not="it needs torchvision")
    with pytest.raises(InvalidRequestError, match=r"^image 0: .*\(it needs torchvision\)\. "):
        await take_in("data:,", door=door)
