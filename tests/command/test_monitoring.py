"""What a user sees of an instance: the summary, reports, status, top, metrics and logs."""

import contextlib
import fcntl
import http.client
import json
import os
import pty
import re
import secrets
import select
import signal
import socket
import struct
import subprocess
import termios
import time
from html.parser import HTMLParser
from pathlib import Path

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from harness import BINARY, clean_environment, run, undocumented, wait_until
from harness.fronts import NEEDS_FUSE
from harness.ports import free_ports

MIB = 1 << 20
HOSTILE = b"<img src=x onerror=alert(1)>\"'&amp;\x1b[2J\xc2\x9b\n\xe2\x80\xae\xff"
HOSTILE_SHOWN = "<img src=x onerror=alert(1)>\"'&amp;\\u{1b}[2J\\u{9b}\\n\\u{202e}\\xff"


@pytest.fixture
def job(mayfly, tmp_path):
    """Runs a script at the top of a new instance's mount, from `tmp_path`."""

    def job(script, *options, env=None, **keywords):
        command = ["--", "sh", "-c", f'cd "$MAYFLY_MOUNT" && {script}']
        env = {"XDG_STATE_HOME": tmp_path / "state"} | (env or {})
        return run(mayfly, "run", *options, *command, cwd=tmp_path, env=env, **keywords)

    return job


def test_a_job_ends_with_a_summary_on_standard_error(job, tmp_path):
    (tmp_path / "input").write_bytes(bytes(3 * MIB))
    script = "dd if=data of=ckpt bs=64k count=32 status=none && echo done"
    options = ["--access", "preload", "--stage-in", "input", "data", "--stage-out", "ckpt", "out"]
    ran = job(script, *options)
    assert ran.stdout == "done\n"
    assert "read 2.0 MiB in 1 file, 100% served on the same node" in ran.stderr
    assert "wrote 2.0 MiB in 1 file" in ran.stderr
    assert "staged in 3.0 MiB in 1 file; staged out 2.0 MiB in 1 file" in ran.stderr
    assert re.search(r"waited [\d.]+ [µm]?s on Mayfly", ran.stderr)
    assert job("true", "--access", "preload", "--no-summary").stderr == ""


@pytest.mark.parametrize("access", ["preload", pytest.param("fuse", marks=NEEDS_FUSE)])
def test_status_counts_what_each_nodes_programs_did(up, access):
    instance = up(access=access)
    instance.shell("dd if=/dev/urandom of=big bs=1M count=32 status=none; echo 1234 >> log")
    instance.shell("dd if=big of=/dev/null bs=1M status=none", node=1)

    status = instance.status()
    writer, reader = (node["activity"] for node in status["nodes"])
    assert writer["written"] == {"files": 2, "bytes": 32 * MIB + 5}
    assert (writer["read"]["bytes"], reader["written"]["bytes"]) == (0, 0)
    assert reader["read"] == status["activity"]["read"] == {"files": 1, "bytes": 32 * MIB}
    remote = status["nodes"][0]["stored_bytes"]
    assert reader["fetched_bytes"] == pytest.approx(remote, abs=MIB)
    assert status["local_share"] == pytest.approx(1 - remote / (32 * MIB), abs=0.04)
    reads = reader["operations"]["read"]
    assert 0 < reads["p50_seconds"] <= reads["p99_seconds"]
    assert reader["waited_seconds"] > 0
    assert re.search(r"^1 +up +\S+ +32M +0 ", instance.mayfly("status").stdout, re.MULTILINE)


@pytest.mark.parametrize("source", ["--stage-in", "--dataset"])
def test_the_local_share_of_tiny_files_leaves_out_padding(job, tmp_path, source):
    (tmp_path / "images").mkdir()
    for number in range(40):
        (tmp_path / f"images/{number}").write_bytes(b"x" * 100)
    script = 'for _ in 1 2 3 4; do sha1sum "$MAYFLY_MOUNT"/data/*; done'
    options = ["--nodes", "2", "--access", "preload", "--report", "report.json"]
    job(script, *options, source, "images", "data")

    report = json.loads((tmp_path / "report.json").read_text())
    fetched = report["activity"]["fetched_bytes"]
    assert fetched in range(100, 4000, 100)
    assert report["local_share"] == pytest.approx(1 - fetched / 16_000)


def test_reads_that_never_reach_the_daemon_are_counted(job, tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/one").write_bytes(bytes(1000))
    script = 'for _ in 1 2 3 4 5; do sha1sum "$MAYFLY_MOUNT/data/one"; done'
    options = ["--access", "preload", "--dataset", "images", "data", "--report", "report.json"]
    assert "loaded 1000 B of datasets" in job(script, *options).stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["activity"]["read"] == {"files": 5, "bytes": 5000}
    assert report["busiest_files"] == [{"path": "data/one", "read_bytes": 5000, "written_bytes": 0}]


def test_every_field_of_a_report_is_documented(job, tmp_path):
    staging = ["--stage-out", "file", "out", "--drain", "file", "drained"]
    script = f'echo hello > file && {BINARY} status --json > "{tmp_path}/status.json"'
    job(script, "--access", "preload", *staging, "--report", "report.json")
    status, report = (
        json.loads((tmp_path / f"{it}.json").read_text()) for it in ("status", "report")
    )
    assert status["version"] == report["version"] == 1
    assert status["nodes"][0]["staging"]["drains"] and report["nodes"][0]["transfers"]
    assert undocumented([status, report], "monitoring.md") == set()


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_has_the_jobs_history_and_keeps_names_as_text(job, tmp_path):
    name = os.fsdecode(HOSTILE)
    script = """head -c 3M /dev/zero > "$NAME" && sleep 1 && head -c 1M /dev/zero > late &&
        head -c 5 /dev/zero > gone && rm gone && sha1sum < late"""
    options = ["--nodes", 3, "--access", "preload", "--stage-out", name, name]
    reports = ["--report", "new/page.HTML", "--report", "data.json"]
    ran = job(script, *options, *reports, env={"NAME": name})
    assert not re.search("[\x1b\x9b\u202e]", ran.stderr)

    report = json.loads((tmp_path / "data.json").read_text())
    assert report["busiest_files"] == [
        {"path": HOSTILE_SHOWN, "read_bytes": 0, "written_bytes": 3 * MIB},
        {"path": "late", "read_bytes": MIB, "written_bytes": MIB},
        {"path": None, "read_bytes": 0, "written_bytes": 5},
    ]
    step_seconds = report["timeline"][0]["end_seconds"]
    written = [step["written_bytes_per_second"] * step_seconds for step in report["timeline"]]
    assert sum(written) == pytest.approx(4 * MIB + 5)
    assert re.search("x-+x", "".join("x" if bytes else "-" for bytes in written))

    page = Page((tmp_path / "new/page.HTML").read_text())
    assert HOSTILE_SHOWN in page.texts
    assert page.tags.count("svg") == 6
    assert not {"img", "script", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--report", "report.txt"], ".html"),
        (["--report", "/dev/null/report.html"], "cannot write /dev/null/report.html"),
        (["--mount", "bb", "--report", "bb/report.html"], "outside it"),
        (["--log", "."], "is a folder"),
        (["--metrics", "127.0.0.1"], "0.0.0.0:9477"),
    ],
)
def test_a_mistake_is_refused_before_the_job(job, options, named):
    refused = job("echo ran", *options, status=None)
    assert refused.returncode in (2, 125) and refused.stdout == ""
    assert named in refused.stderr


def test_a_report_that_cannot_be_written_fails_the_run_but_not_the_stage_out(job, tmp_path):
    script = f"echo weights > ckpt && mkdir {tmp_path}/first.html"
    reports = ["--report", "first.html", "--report", "second.json"]
    assert "first.html" in job(script, "--stage-out", "ckpt", "out", *reports, status=125).stderr
    assert (tmp_path / "out").read_text() == "weights\n"
    assert (tmp_path / "second.json").exists()


def test_down_writes_a_report_that_names_a_lost_node(up, tmp_path):
    instance = up("--deadline", "1s", "--log", tmp_path / "log")
    lost = instance.status()["nodes"][1]
    os.unlink(Path(lost["scratch"]) / "mayfly-scratch")
    os.kill(lost["pid"], signal.SIGKILL)
    assert "node 1: down" in instance.down("--report", tmp_path / "report.html").stderr
    assert "node 1: down" in (tmp_path / "report.html").read_text()
    assert "is gone" in (tmp_path / "log").read_text()


def test_logs_are_kept_only_after_a_failure(job, tmp_path):
    name = f"test-{secrets.token_hex(4)}"
    log = tmp_path / f"state/mayfly/{name}.log"
    job("true", "--name", name)
    assert not log.exists()
    assert str(log) in job("exit 3", "--name", name, "--nodes", 2, status=3).stderr
    assert re.search(r"INFO node\{rank=1\}.* serving", log.read_text())
    job("exit 3", "--name", name, env={"MAYFLY_LOG_LEVEL": " WARN "}, status=3)
    assert "INFO" not in log.read_text()
    assert "MAYFLY_LOG_LEVEL" in job("true", env={"MAYFLY_LOG_LEVEL": "loud"}, status=125).stderr


@contextlib.contextmanager
def started(*command, **options):
    process = subprocess.Popen([str(word) for word in command], env=clean_environment(), **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def has_socket(pid):
    with contextlib.suppress(FileNotFoundError):
        return any(
            os.readlink(it).startswith("socket:") for it in Path(f"/proc/{pid}/fd").iterdir()
        )


# The daemon that is asked times the others, and the command times that one.
@pytest.mark.parametrize("nodes", [1, 3])
def test_status_flags_a_node_that_is_only_slow(mayfly, up, nodes):
    instance = up(nodes=nodes)
    pid = instance.status()["nodes"][-1]["pid"]
    os.kill(pid, signal.SIGSTOP)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with started(mayfly, "status", "--name", instance.name, text=True, **streams) as status:
        wait_until(lambda: has_socket(status.pid), "the command to ask")
        time.sleep(2.5)
        os.kill(pid, signal.SIGCONT)
        table = status.communicate(timeout=20)[0]
    assert re.search(rf"^{nodes - 1} +slow ", table, re.MULTILINE)
    assert len(re.findall(r"^\d +up ", table, re.MULTILINE)) == nodes - 1


def test_counting_does_not_wake_an_idle_daemon(up):
    instance = up(nodes=1)
    instance.shell("echo hello > file")
    status = Path(f"/proc/{instance.status()['nodes'][0]['pid']}/status")

    def is_quiet():
        """The daemon looks at its scratch every 2 s, and the timeline would add 20 in a second."""
        sleeps = re.compile(r"^voluntary_ctxt_switches:\s+(\d+)", re.MULTILINE)
        before = int(sleeps.search(status.read_text())[1])
        time.sleep(1)
        return int(sleeps.search(status.read_text())[1]) - before <= 1

    wait_until(is_quiet, "the daemon to sleep")


def test_top_shows_rates_and_drains_and_ends_with_the_instance(mayfly, up, tmp_path):
    instance = up("--drain", os.fsdecode(HOSTILE), tmp_path / "out")
    top = [mayfly, "top", "--name", instance.name, "--interval", "100ms"]
    with started(*top, stdout=subprocess.PIPE, text=True) as top:
        assert top.stdout.readline().startswith(instance.name)
        instance.shell("head -c 8M /dev/zero > file", node=1)
        assert any(re.match(r"1 +up +\S+ +0 +[\d.]+[KMG] ", line) for line in top.stdout)
        assert any(line.startswith(f"drain {HOSTILE_SHOWN} -> ") for line in top.stdout)
        instance.down("--discard")
        top.communicate(timeout=20)
        assert top.returncode == 0


def test_top_fits_a_terminal_and_gives_it_back(mayfly, up):
    instance = up(nodes=8)
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 7, 100, 0, 0))
    settings, shown = termios.tcgetattr(theirs), bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 4096))
        return text in shown

    top = ["env", "TERM=xterm", mayfly, "top", "--name", instance.name]
    with started(*top, stdin=theirs, stdout=theirs) as top:
        wait_until(lambda: shows(b"quieter nodes\x1b[J"), "a whole screen")
        assert shown.split(b"\x1b[J")[0].count(b"\n") == 6
        os.write(ours, b"q")
        assert top.wait(20) == 0
    wait_until(lambda: shows(b"\x1b[?1049l"), "the first screen")
    assert termios.tcgetattr(theirs) == settings
    os.close(ours)
    os.close(theirs)


def scrape(port, path="/metrics"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as client:
        client.request("GET", path)
        reply = client.getresponse()
        return reply.status, reply.read().decode()


def figures(port):
    families = text_string_to_metric_families(scrape(port)[1])
    samples = (sample for family in families for sample in family.samples)
    return {(it.name, it.labels["rank"], it.labels.get("operation")): it.value for it in samples}


def test_metrics_are_served_only_on_request(up, job):
    [port] = free_ports(1)
    with socket.create_server(("127.0.0.1", port)):
        assert "--metrics" in job("true", "--metrics", port, status=125).stderr
    instance = up("--metrics", port)
    instance.shell("head -c 5000 /dev/zero > secret-name", node=1)

    with socket.create_connection(("127.0.0.1", port)) as stalled:
        stalled.sendall(b"GET /met")
        found = figures(port)
    assert found["mayfly_written_bytes_total", "1", None] == 5000
    assert found["mayfly_written_bytes_total", "0", None] == 0
    assert found["mayfly_operation_seconds_count", "1", "open"] >= 1
    names = {re.sub("^mayfly_|_(bucket|count|sum)$", "", name) for name, _, _ in found}
    assert undocumented(dict.fromkeys(names), "monitoring.md") == set()
    assert "secret-name" not in scrape(port)[1]
    assert scrape(port, "/")[0] == 404

    pid = instance.status()["nodes"][0]["pid"]
    os.kill(pid, signal.SIGSTOP)
    found = figures(port)
    os.kill(pid, signal.SIGCONT)
    assert [found["mayfly_up", rank, None] for rank in "01"] == [0, 1]


def test_without_the_option_only_the_daemons_have_a_port(instance):
    daemons = [node["pid"] for node in instance.status()["nodes"]]
    keeper = Path(f"/proc/{daemons[0]}/stat").read_text().rpartition(")")[2].split()[1]
    listening = run("ss", "--listening", "--tcp", "--processes").stdout.splitlines()
    assert len([line for line in listening if f"pid={keeper}," in line]) == len(daemons)
