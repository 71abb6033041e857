"""Bad input at either end gets an error that names the cause, and disturbs no other server."""

import contextlib
import json
import socket
import threading
import traceback

import numpy as np
import pytest

import reshard as rs
from reshard.transfer.remote import channel
from reshard.transfer.remote.address import parsed_address
from tests.support import assert_every_block_matches, attr, counting, mesh_of

WHOLE, TARGET = counting(8, 6), attr(mesh_of(3, first=4), "S1")


def tree(layout="S0"):
    return {"w": rs.DistTensor(WHOLE, attr(mesh_of(4), layout))}


@pytest.fixture(scope="module")
def ends():
    with rs.Publisher(tree()) as publisher, rs.Subscriber(publisher.address, TARGET) as subscriber:
        publisher.publish(tree())
        yield publisher, subscriber


@pytest.fixture
def publisher(ends):
    """A publisher whose one subscriber must still be served after the test."""
    yield ends[0]
    assert_every_block_matches(ends[1].pull()["w"], WHOLE)


@contextlib.contextmanager
def channel_to(publisher):
    endpoint = parsed_address(publisher.address).endpoint
    link = socket.create_connection((endpoint.host, endpoint.port), timeout=20)
    with contextlib.closing(channel.Channel(link, "The publisher")) as own:
        yield own


@contextlib.contextmanager
def something_that_says(*lines):
    """Give the address of a listener that is no publisher."""
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def answer():
            with listener.accept()[0] as link, contextlib.suppress(OSError):
                link.sendall(b"".join(lines))
                while link.recv(4096):
                    pass

        (thread := threading.Thread(target=answer)).start()
        yield f"reshard://127.0.0.1:{listener.getsockname()[1]}/{'0' * 32}"
        thread.join()


def test_it_listens_on_loopback_and_shows_its_secret_only_in_the_address(ends):
    publisher, subscriber = ends
    assert publisher.address.startswith("reshard://127.0.0.1:")
    secret = publisher.address.rpartition("/")[2]
    for text in (repr(publisher), repr(subscriber), repr(vars(publisher)), repr(vars(subscriber))):
        assert secret not in text


@pytest.mark.parametrize(
    "form", [" {} ", "{}\r\n", '"{}"', "'{}'\n", "\ufeff{}", "<{}>", "\u201c{}\u201d"]
)
def test_a_pasted_address_reads_as_a_clean_one(publisher, form):
    assert parsed_address(form.format(publisher.address)) == parsed_address(publisher.address)


@pytest.mark.parametrize(
    ("damage", "kind", "words"),
    [
        (lambda a: a[:-1] + "01"[a[-1] == "0"], PermissionError, "wrong secret"),
        (lambda a: a[:-1], ValueError, "not a publisher's address"),
        (lambda a: a.removeprefix("reshard://"), ValueError, "reshard://HOST:PORT/SECRET"),
        (lambda a: a.encode(), TypeError, "got a bytes"),
    ],
)
def test_a_wrong_address_is_refused_without_being_repeated(publisher, damage, kind, words):
    with pytest.raises(kind, match=words) as refusal:
        rs.Subscriber(damage(publisher.address), TARGET)
    assert publisher.address[-32:-2] not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize(
    ("line", "kind", "words"),
    [
        (b'{"ask": "first description"}\n', PermissionError, "wrong secret"),
        (b"GET / HTTP/1.1\r\n", ValueError, "malformed"),
        (b"[1, 2]\n", ValueError, "no JSON object"),
        (b"\xff\xfe\n", ValueError, "malformed"),
        (b"x" * 1025, ValueError, "past the limit of 1 KiB"),
    ],
)
def test_nothing_is_told_without_the_secret(publisher, line, kind, words):
    with channel_to(publisher) as own:
        assert own.receive().keys() == {"reshard", "challenge"}
        own.socket.sendall(line)
        with pytest.raises(kind, match=words):
            own.receive()
        with pytest.raises(ConnectionError):
            own.receive()


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ({}, "malformed"),
        ({"ask": "more"}, "asks for 'more'"),
        ({"ask": "hold", "least": "0", "seconds": 1}, "must be an integer"),
        ({"ask": "boxes", "boxes": 3}, "malformed"),
        ({"ask": "boxes", "boxes": []}, "1 byte to 8 MiB"),
        ({"ask": "boxes", "boxes": [[5, 0, [0, 0], [1, 1]]]}, "no block 0 of value 5"),
        ({"ask": "boxes", "boxes": [[0, 0, [1, 0], [2, 6]]]}, r"no box \(2, 6\) at \(1, 0\)"),
        ({"ask": "boxes", "boxes": [[0, 0, [-1, 0], [1, 1]]]}, "at least 0"),
    ],
)
def test_a_malformed_request_is_answered_with_its_fault(publisher, message, words):
    with channel_to(publisher) as own:
        own.greet_publisher(parsed_address(publisher.address).secret)
        own.send({"ask": "hold", "least": 0, "seconds": 1})
        assert own.receive()["version"] == 0
        own.send(message)
        with pytest.raises(ValueError, match=words):
            own.receive()


GREETING = json.dumps({"reshard": channel.PROTOCOL, "challenge": "0"}).encode() + b"\n"


@pytest.mark.parametrize(
    ("lines", "kind", "words"),
    [
        ([b"220 ready\r\n"], ValueError, "malformed"),
        ([b'{"reshard": 99}\n'], ValueError, "protocol 99.*same release"),
        ([GREETING, b'{"proof": "0"}\n'], PermissionError, "does not know the secret"),
        ([], TimeoutError, "did not answer"),
    ],
)
def test_a_subscriber_takes_nothing_from_what_is_not_its_publisher(lines, kind, words):
    with something_that_says(*lines) as address, pytest.raises(kind, match=words):
        rs.Subscriber(address, TARGET, timeout=20 if lines else 0.1)


@pytest.mark.parametrize(
    ("targets", "kind", "words"),
    [
        (attr(mesh_of(2), "S2"), ValueError, "Leaf 'w'.*out of range"),
        ({"v": TARGET}, ValueError, "'w' has no target"),
        ({"w": TARGET, "v": TARGET}, ValueError, "has the unknown 'v'"),
        ("S0", TypeError, "names no mesh"),
        (attr(mesh_of(9), "S0"), ValueError, "JAX has 8 devices"),
    ],
)
def test_targets_that_do_not_fit_are_refused_at_once(publisher, targets, kind, words):
    with pytest.raises(kind, match=words):
        rs.Subscriber(publisher.address, targets)


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        (lambda: {"out": tree()}, ValueError, "Leaf 'w': In out it is"),
        (lambda: {"out": {"v": WHOLE}}, ValueError, "lacks 'w' and has the unknown 'v'"),
        (lambda: {"timeout": 0}, ValueError, "newest_version"),
        (lambda: {"timeout": np.nan}, ValueError, "timeout is from above 0"),
        (lambda: {"timeout": "5"}, TypeError, "number of seconds"),
        (lambda: {"newer_than": 1.5}, TypeError, "newer_than must be an integer"),
    ],
)
def test_a_bad_pull_is_refused(publisher, ends, arguments, kind, words):
    with pytest.raises(kind, match=words):
        ends[1].pull(**arguments())


def test_a_refused_publish_leaves_the_last_version(publisher):
    with pytest.raises(ValueError, match=r"Leaf 'w': It is .* S1"):
        publisher.publish(tree("S1"))
    with pytest.raises(ValueError, match="lacks 'w'"):
        publisher.publish({})
    with pytest.raises(TypeError, match="version must be an integer"):
        publisher.publish(tree(), version="1")
    assert publisher.version == 0


def test_a_tree_past_the_message_limit_is_refused(monkeypatch):
    monkeypatch.setattr(channel, "MAX_MESSAGE_BYTES", 100)
    with pytest.raises(ValueError, match="past the limit of 100 B"):
        rs.Publisher(tree())


def test_a_host_is_text_and_may_be_pasted():
    with pytest.raises(TypeError, match="host is a name"):
        rs.Publisher(tree(), host=8000)
    with rs.Publisher(tree(), host=" 127.0.0.1\n") as publisher:
        publisher.publish(tree())
        assert publisher.address.startswith("reshard://127.0.0.1:")
        with rs.Subscriber(publisher.address, TARGET) as subscriber:
            assert_every_block_matches(subscriber.pull()["w"], WHOLE)
    for call in (subscriber.pull, lambda: publisher.publish(tree())):
        with pytest.raises(RuntimeError, match="is closed"):
            call()
