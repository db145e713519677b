"""Real servers on loopback, as a pytest plugin. Each starts when a test first needs it.

``scripts/install-servers.sh`` installs them. A test whose server or client is absent skips, unless
``ROWDELTA_TEST_SERVERS=required``. Every client gets dummy credentials and a loopback address, so
none looks for real ones.
"""

import base64
import contextlib
import getpass
import http.server
import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import fsspec
import pytest

import valkey_nodes
from tests.support.processes import wait_until

BUCKET = "rowdelta-tests"
PASSWORD = "hunter2"

_AZURITE = Path(__file__).parents[2] / ".servers/azurite/node_modules/.bin"
_PLACES = [os.environ["PATH"], "/usr/sbin", str(_AZURITE)]
_NO_SERVER = "no server: "


def pytest_terminal_summary(terminalreporter):
    reasons = {report.longrepr[2] for report in terminalreporter.stats.get("skipped", [])}
    absent = sorted(reason.partition(_NO_SERVER)[2] for reason in reasons if _NO_SERVER in reason)
    if absent:
        terminalreporter.write_line(f"Skipped the tests that need {'; '.join(absent)}.")
        terminalreporter.write_line("docs/contributing.md says how to run them.")


def _lacking(what):
    if os.environ.get("ROWDELTA_TEST_SERVERS") == "required":
        pytest.fail(_NO_SERVER + what)
    pytest.skip(_NO_SERVER + what)


def _program(name):
    return shutil.which(name, path=os.pathsep.join(_PLACES)) or _lacking(f"the program {name}")


def _packages(*names):
    for name in names:
        if importlib.util.find_spec(name) is None:
            _lacking(f"the package {name}")


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def _serving(command, port, folder, **variables):
    """Run a server, and all that it starts, for the length of the block."""
    with open(folder / "output", "w") as output:
        server = subprocess.Popen(
            [str(word) for word in command],
            cwd=folder,
            env={**os.environ, **variables},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def is_listening():
        assert server.poll() is None, (folder / "output").read_text()
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with server:
        try:
            wait_until(is_listening)
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture
def serve_http(monkeypatch):
    """``serve_http(handler_class)`` is the host and port of a mock, until the test ends."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with contextlib.ExitStack() as stack:

        def serve(handler_class):
            handler_class.log_message = lambda *_: None
            server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler_class)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.enter_context(server)
            stack.callback(server.shutdown)
            return f"127.0.0.1:{server.server_port}"

        yield serve


@pytest.fixture
def url_on(request, monkeypatch):
    """``url_on("s3")`` is the URL of an empty log on that server. fsspec gets its credentials."""

    def new_url(kind):
        base, options = request.getfixturevalue(f"{kind}_server")
        monkeypatch.setitem(fsspec.config.conf, base.partition("://")[0], options)
        return f"{base}/{uuid.uuid4().hex}"

    return new_url


@pytest.fixture(scope="session")
def s3_server():
    """SeaweedFS takes long to start, so all of pytest's workers share one that runs already."""
    endpoint = os.environ.get("ROWDELTA_TEST_S3") or _lacking("an S3 server in ROWDELTA_TEST_S3")
    options = {"endpoint_url": endpoint, "key": "rowdelta", "secret": "rowdelta"}
    fsspec.filesystem("s3", **options).makedirs(BUCKET, exist_ok=True)
    return f"s3://{BUCKET}", options


@pytest.fixture(scope="session")
def gcs_server(tmp_path_factory):
    """The server in ROWDELTA_TEST_GCS, or else an emulator that ignores conditional writes."""
    _packages("gcsfs")
    # Otherwise gcsfs asks for each bucket's layout over gRPC, which no emulator here serves.
    os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
    os.environ["NO_GCE_CHECK"] = "true"
    with contextlib.ExitStack() as stack:
        if not (endpoint := os.environ.get("ROWDELTA_TEST_GCS")):
            _packages("gcp_storage_emulator")
            port = _free_port()
            command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory"]
            command += ["--host", "127.0.0.1", "--port", port]
            stack.enter_context(_serving(command, port, tmp_path_factory.mktemp("gcs")))
            endpoint = f"http://127.0.0.1:{port}"
        options = {"endpoint_url": endpoint, "token": "anon", "project": "tests"}
        bucket = f"{BUCKET}-{uuid.uuid4().hex}"
        fsspec.filesystem("gcs", **options).mkdir(bucket)
        yield f"gcs://{bucket}", options


@pytest.fixture(scope="session")
def azure_server(tmp_path_factory):
    _packages("adlfs")
    port, key = _free_port(), base64.b64encode(PASSWORD.encode()).decode()
    command = [_program("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", port]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    with _serving(command, port, tmp_path_factory.mktemp("azure"), AZURITE_ACCOUNTS=f"tests:{key}"):
        account = f"AccountName=tests;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/tests"
        options = {"connection_string": f"DefaultEndpointsProtocol=http;{account}"}
        fsspec.filesystem("abfs", **options).mkdir(BUCKET)
        yield f"abfs://{BUCKET}", options


@pytest.fixture(scope="session")
def sftp_server(tmp_path_factory):
    _packages("paramiko")
    sshd, port, folder = _program("sshd"), _free_port(), tmp_path_factory.mktemp("sftp")
    key = folder / "key"  # of both the host and the user
    subprocess.run([_program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (folder / "config").write_text(f"""
        ListenAddress 127.0.0.1:{port}
        HostKey {key}
        AuthorizedKeysFile {key}.pub
        AuthenticationMethods publickey
        StrictModes no
        PidFile none
        ForceCommand internal-sftp
        Subsystem sftp internal-sftp
    """)
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # it refuses to start without
    with _serving([sshd, "-D", "-e", "-f", folder / "config"], port, folder):
        options = {"key_filename": str(key), "allow_agent": False, "look_for_keys": False}
        yield f"sftp://{getpass.getuser()}@127.0.0.1:{port}{folder}/my logs", options


@pytest.fixture(scope="session")
def smb_server(tmp_path_factory):
    _packages("smbclient")
    smbd, port, folder = _program("smbd"), _free_port(), tmp_path_factory.mktemp("smb")
    (folder / "share").mkdir()
    (config := folder / "config").write_text(f"""
        [global]
        interfaces = 127.0.0.1
        bind interfaces only = yes
        smb ports = {port}
        disable netbios = yes
        load printers = no
        log file = {folder}/log
        private dir = {folder}
        lock directory = {folder}
        state directory = {folder}
        cache directory = {folder}
        pid directory = {folder}
        ncalrpc dir = {folder}/rpc
        [{BUCKET}]
        path = {folder}/share
        read only = no
    """)
    user = getpass.getuser()
    add_user = [_program("pdbedit"), "-s", config, "--create", "--password-from-stdin", "-u", user]
    subprocess.run(add_user, input=f"{PASSWORD}\n".encode() * 2, check=True, capture_output=True)
    with _serving([smbd, "--foreground", "--no-process-group", "-s", config], port, folder):
        yield f"smb://{user}:{PASSWORD}@127.0.0.1:{port}/{BUCKET}/my logs", {}


@pytest.fixture(scope="session")
def ftp_server(tmp_path_factory):
    _packages("pyftpdlib")
    port, folder = _free_port(), tmp_path_factory.mktemp("ftp")
    command = [sys.executable, "-m", "pyftpdlib", "--interface", "127.0.0.1", "--port", port]
    command += ["--write", "--username", "tests", "--password", PASSWORD, "--directory", folder]
    with _serving(command, port, folder):
        yield f"ftp://tests:{PASSWORD}@127.0.0.1:{port}/my logs", {}


@pytest.fixture(scope="session")
def start_nodes(tmp_path_factory):
    """``start_nodes(count)`` is a context manager for new Valkey or Redis servers."""
    _packages("redis", "hiredis")
    if valkey_nodes.find_server() is None:
        _lacking("the program valkey-server or redis-server")
    return lambda *args, **options: valkey_nodes.Nodes(
        tmp_path_factory.mktemp("valkey"), *args, **options
    )


@pytest.fixture(scope="session")
def valkey_server(start_nodes):
    with start_nodes(1) as nodes:
        yield nodes


@pytest.fixture(scope="session")
def valkey_cluster(start_nodes):
    with start_nodes(3) as nodes:
        yield nodes


@pytest.fixture
def store(valkey_server):
    """An empty row store of one server."""
    valkey_server.flush()
    return valkey_server


@pytest.fixture(params=["server", "cluster"])
def any_store(request, start_nodes):
    nodes = request.getfixturevalue(f"valkey_{request.param}")
    nodes.flush()
    return nodes
