"""The site's settings: `mayfly slurm init`, mistakes in them, and the network that they name."""

import shutil
import stat

import pytest

from harness import run
from harness.slurm import (
    SAVE,
    WRITE,
    assert_saved,
)

pytestmark = pytest.mark.needs_root


def test_an_admins_mistake_fails_only_the_jobs_that_ask(cluster):
    cluster.configure('capacty = "1G"\n')
    asking, other = cluster.submit("true", "-C", "mayfly"), cluster.submit("true")
    assert "capacty: unknown key" in asking.wait("FAILED").output()
    other.wait()

    site = cluster.site / "site.toml"
    cluster.configure()
    site.write_text(site.read_text().replace('"/mnt"', '"/mnt/made/on-demand"'))
    assert "/mnt/made" in cluster.submit("true", "-N1", "-C", "mayfly").wait("FAILED").output()
    cluster.run("mkdir", "/mnt/made", host="n1")
    cluster.submit("true", "-N1", "-wn1", "-C", "mayfly").wait()
    cluster.run("rmdir", "/mnt/made/on-demand", "/mnt/made", host="n1")

    cluster.configure()
    settings = cluster.slurm_conf.read_text()
    try:
        cluster.slurm_conf.write_text(settings.replace("DeferBatch", "DeferBatch,Serial"))
        assert "has Serial" in cluster.submit("true", "-C", "mayfly").wait().output()
    finally:
        cluster.slurm_conf.write_text(settings)


def test_the_daemons_keep_to_the_sites_interface_and_ports(cluster):
    cluster.configure('interface = "eth0"\nports = "28000-28009"\n')
    job = cluster.submit(f"{WRITE}; srun ss -Hltn '( sport >= 28000 and sport <= 28009 )'", SAVE)
    listening = sorted(line.split()[3] for line in job.wait().output().splitlines())
    assert listening == [f"10.77.0.{n}:{28000 + job.id % 10}" for n in (1, 2, 3)]
    assert_saved(job)


def test_a_proxy_that_the_prolog_sets_reaches_the_daemon(cluster):
    prolog = cluster.site / "prolog"
    usual = prolog.read_text()
    prolog.write_text(usual.replace("\nmayfly=", "\nexport https_proxy=http://login:1\nmayfly="))
    script = "grep -z proxy $(dirname $(grep -ls ^mayfly-daemon /proc/[0-9]*/comm))/environ"
    try:
        assert "https_proxy=http://login:1" in cluster.submit(script, "-Cmayfly").wait().output()
    finally:
        prolog.write_text(usual)


def test_init_names_the_sites_traps(mayfly, tmp_path):
    (tmp_path / "slurm.conf").write_text("EpilogTimeout=60\nHealthCheckProgram=/usr/sbin/nhc\n")
    (tmp_path / "plugstack.conf").write_text("required spank_pyxis.so\n")
    words = ["slurm", "init", tmp_path / "site", "--scratch", "/nvme"]
    said = run(mayfly, *words, env={"SLURM_CONF": tmp_path / "slurm.conf"}).stderr
    for advice in ("raise it to 2160", "/etc/enroot/mounts.d", "spare processes named mayfly-"):
        assert advice in said


def test_init_keeps_the_key_and_the_admins_edits(mayfly, tmp_path):
    site = tmp_path / "site"
    printed = run(mayfly, "slurm", "init", site, "--scratch", "/nvme", umask=0o077).stdout
    assert f"\nProlog={site}/prolog\n" in printed
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in site.iterdir()}
    hooks = dict.fromkeys(["prolog", "epilog", "task-prolog"], 0o755)
    assert modes == {"site.key": 0o600, "site.toml": 0o644} | hooks

    with open(site / "site.toml", "a") as settings, open(site / "prolog", "a") as prolog:
        settings.write('feature = "bb"\r\n')
        prolog.write("# ours\n")
    before = {path: path.read_bytes() for path in site.iterdir()}
    again = run(mayfly, "slurm", "init", site, "--scratch", "/other")
    assert {path: path.read_bytes() for path in site.iterdir()} == before
    assert "scratch stays /nvme" in again.stderr
    assert "sbatch -C bb" in again.stdout

    moved = shutil.copy(mayfly, tmp_path / "mayfly")
    run(moved, "slurm", "init", site)
    assert f"\nmayfly={moved}\n" in (site / "prolog").read_text()
    assert (site / "prolog").read_text().endswith("# ours\n")
