"""A URL's secrets show nowhere, a chained URL hides no commit, and an exit loses none."""

import http.server
import traceback

import pytest

import rowdelta
from rowdelta._utils.redaction import redacted
from rowdelta.cli.main import main
from tests.support.commands import output
from tests.support.models.recommenders import Small
from tests.support.models.trainer import Trainer, files, synced
from tests.support.processes import run_python
from tests.support.rollouts import serves, trainer_of

SECRET = "hunter2"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://bob:hunter2@host:22/log", "sftp://bob:***@host:22/log"),
        ("s3://key:a/b@c d+e@bucket/log", "s3://key:***@bucket/log"),
        ("https://token@host/log", "https://***@host/log"),
        ("dir::https://host/log?sig=a%2Fb&se=1", "dir::https://host/log?***"),
        ("https://host:8443/log?user=a@b.c&sig=s", "https://host:***"),
        ("abfs://container@account/log", None),
        ("s3://bucket/run:1@a/what?", None),
        ("/data/bob:1@a?b=c", None),
    ],
)
def test_what_a_url_shows(url, shown):
    assert redacted(url) == (shown or url)


@pytest.fixture(params=[404, 503])
def failing_server(request, serve_http):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(request.param)

        do_HEAD = do_PUT = do_GET

    return serve_http(Handler)


def all_text_of(error):
    """Also of the exceptions that a traceback leaves out."""
    text = "".join(traceback.format_exception(error)) + repr(error) + repr(vars(error))
    return text + "".join(map(all_text_of, filter(None, {error.__cause__, error.__context__})))


@pytest.mark.parametrize("form", ["http://bob:{1}@{0}/{2}", "http://{0}/{2}?sig={1}%2F"])
def test_no_error_shows_a_secret(form, failing_server, capsys):
    log, file = (form.format(failing_server, SECRET, name) for name in ("log", "model.pt2"))
    calls = [
        lambda: rowdelta.Replica.open(log, timeout=0.01),
        lambda: rowdelta.verify(log),
        lambda: rowdelta.inspect(file),
        lambda: rowdelta.inspect(log + ".json"),
        lambda: rowdelta.load(file),
        lambda: Trainer(log),
        lambda: Trainer(log, retries=0, allow_unfenced=True).publish(),
        lambda: synced(log.replace("http", "nothing")),
        lambda: synced(f"simplecache::{log}"),
    ]
    for call in calls:
        with pytest.raises(rowdelta.RowDeltaError, match=failing_server) as caught:
            call()
        assert SECRET not in all_text_of(caught.value)
    assert SECRET not in output(capsys, "promote", log, 1, code=2)
    with pytest.raises(SystemExit):
        main(["verify", "one", log])
    assert SECRET not in capsys.readouterr().err


def test_no_file_of_a_shared_directory_holds_a_secret(tmp_path):
    url = f"memory://bob:{SECRET}@{tmp_path.name}/log"
    (trainer := trainer_of(Small, url)).publish()
    assert serves(rowdelta.Replica.open(url, shared=tmp_path), trainer)
    assert files(tmp_path) and not any(SECRET.encode() in f.read_bytes() for f in files(tmp_path))


def test_a_chained_url_follows_the_log_or_is_refused(url):
    url = url if "://" in url else "file://" + url.partition("my ")[0]
    (trainer := Trainer(f"dir://inner::{url}")).publish()
    replica = synced(f"dir://inner::{url}")
    for _ in range(2):
        assert trainer.publish() == replica.sync() and trainer.is_served_by(replica)
    assert trainer.is_served_by(synced(f"{url}/inner"))
    for layer in ("simplecache", "filecache", "blockcache", "zip://log"):
        with pytest.raises(rowdelta.ArgumentError, match="cache or an archive"):
            synced(f"{layer}::{url}")
    with pytest.raises(rowdelta.ArgumentError, match="cache or an archive"):
        synced("simplecache://log", storage_options={"target_protocol": "memory"})


AT_EXIT = """
import asyncio, atexit, pathlib, sys, time, fsspec, torch, rowdelta
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper


class Named(AsyncFileSystemWrapper):
    # It needs the loop's executor for each call, as S3's client does for a host name.
    def __init__(self, **options):
        super().__init__(fsspec.filesystem("file", auto_mkdir=True), asynchronous=False)

    _strip_protocol = staticmethod(lambda path: path.removeprefix("named://"))


class Slow:
    def write(self, table, rows):
        time.sleep(0.1)
        print(table)


fsspec.register_implementation("named", Named)
model = torch.nn.EmbeddingBag(10, 2)
publisher = rowdelta.Publisher(rowdelta.track(model), "named://" + sys.argv[1], allow_unfenced=True)
publisher.publish()
model.weight.data.fill_(7)
atexit.register(publisher.publish)
rowdelta.RawEmbeddingStreamer(["a"], [0], [5], Slow()).stream(torch.tensor([1]), torch.ones(1, 2))
"""


def test_what_is_in_flight_at_exit_lands(tmp_path):
    assert run_python(AT_EXIT, tmp_path / "log", cwd=tmp_path) == "a\n"
    assert list(rowdelta.read_log(tmp_path / "log"))[-1].tables[""].values.eq(7).all()
