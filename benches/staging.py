"""Measures stage-in and datasets against `cp -a` and direct reading, and drains beside old files.

    cargo build --release && python benches/staging.py

Sources and scratch share one disk, and the page cache is warm for both sides. The slow source is
slow_source.c, which adds 1 ms to each open, stat, read and page of a listing. The training
measurement needs what examples/train.py needs.
"""

import argparse
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
SMALL_FILE_BYTES = 4096
FILES_PER_FOLDER = 1000
MEBIBYTE = 1 << 20
LARGE_FILE_MEBIBYTES = 4096
# One `cp -a` of the slow source would take five minutes, and its rate is constant.
SLOW_COPY_FILES_MAX = 5000
MEMORY_MEBIBYTES = 256
IDLE_SECONDS = 30

Word = str | int | Path
Environment = dict[str, str]


@dataclass
class Figure:
    work: str
    mayfly_s: float
    baseline_s: float | None
    goal: str


def run(*command: Word, env: Environment | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, env=os.environ | (env or {}), capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr}")
    return done.stdout


def timed(*command: Word, env: Environment | None = None) -> tuple[float, str]:
    os.sync()
    started = time.monotonic()
    output = run(*command, env=env)
    return time.monotonic() - started, output


def touch_memory(size: int) -> None:
    """A virtual machine gives idle pages to its host, and their next user would pay for that."""
    _ = b"\1" * size


def cpu_seconds(pids: list[int]) -> float:
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(it[11]) + int(it[12]) for it in fields) / os.sysconf("SC_CLK_TCK")


def private_mebibytes(pid: int) -> int:
    """A daemon's own memory, without the files and the clients' memory that it maps."""
    found = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[0]) >> 10


def make_files(top: Path, count: int, size: int, per_folder: int = FILES_PER_FOLDER) -> Path:
    for number in range(count):
        folder = top / str(number // per_folder)
        if number % per_folder == 0:
            folder.mkdir(parents=True)
        (folder / str(number)).write_bytes(random.randbytes(size))
    return top


class Bench:
    def __init__(self, mayfly: Path, folder: Path, scale: float, repeats: int) -> None:
        self.mayfly, self.folder, self.scale, self.repeats = mayfly, folder, scale, repeats
        self.mount = folder / "mount"
        (folder / "scratch").mkdir()
        self.start: list[Word] = ["--nodes", 2, "--access", "preload", "--mount", self.mount]
        self.start += ["--scratch", folder / "scratch"]
        self.layer = folder / "slow_source.so"
        layer_source = REPOSITORY / "benches/slow_source.c"
        run("cc", "-O2", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", self.layer, layer_source)

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def slow(self, source: Path) -> Environment:
        settings = {"SLOW_SOURCE": str(source), "SLOW_SOURCE_MICROSECONDS": "1000"}
        return settings | {"LD_PRELOAD": str(self.layer)}

    @contextmanager
    def source(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            yield Path(folder) / "data"

    def stage_in(self, source: Path, env: Environment | None = None) -> float:
        name = ["--name", f"bench-{os.getpid()}"]
        run(self.mayfly, "up", *name, *self.start, env=env)
        try:
            return timed(self.mayfly, "stage-in", *name, source, "data")[0]
        finally:
            run(self.mayfly, "down", *name)

    def copy(self, source: Path, env: Environment | None = None) -> float:
        with self.source() as copy:
            return timed("cp", "-a", "--reflink=never", source, copy, env=env)[0]

    def in_turn(self, *sides: Callable[[], float]) -> list[float]:
        def turn(side: Callable[[], float]) -> float:
            touch_memory(self.scaled(LARGE_FILE_MEBIBYTES * 3 // 2) * MEBIBYTE)
            return side()

        rounds = [[turn(side) for side in sides] for _ in range(self.repeats)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    def against_copy(self, work: str, source: Path) -> Figure:
        ours, theirs = self.in_turn(lambda: self.stage_in(source), lambda: self.copy(source))
        return Figure(work, ours, theirs, "at most 1.5x the time of cp -a")

    def small(self) -> Iterator[Figure]:
        count = self.scaled(100_000)
        with self.source() as source:
            make_files(source, count, SMALL_FILE_BYTES)
            yield self.against_copy(f"stage in {count:,} files of 4 KiB", source)
            (ours,) = self.in_turn(lambda: self.stage_in(source, self.slow(source)))
        sample = min(count, SLOW_COPY_FILES_MAX)
        with self.source() as source:
            make_files(source, sample, SMALL_FILE_BYTES)
            theirs = self.copy(source, self.slow(source)) * count / sample
        goal = f"at most 0.1x the time of cp -a (scaled from {sample:,} files)"
        yield Figure("the same at 1 ms per operation", ours, theirs, goal)

    def large(self) -> Iterator[Figure]:
        mebibytes, block = self.scaled(LARGE_FILE_MEBIBYTES), random.randbytes(MEBIBYTE)
        with self.source() as source:
            with source.open("wb") as file:
                file.writelines(block for _ in range(mebibytes))
            yield self.against_copy(f"stage in one file of {mebibytes:,} MiB", source)

    def first_sample(self, source: Path, sample: str) -> float:
        """From the start of the command to the moment at which the job has the bytes."""
        job = ["sh", "-c", 'cat "$0" >/dev/null && date +%s.%N', self.mount / "data" / sample]
        command = [self.mayfly, "run", *self.start, "--dataset", source, "data", "--", *job]
        started = time.time()
        return float(run(*map(str, command), env=self.slow(source))) - started

    def first(self) -> Iterator[Figure]:
        for count in (self.scaled(100_000), self.scaled(1_000_000)):
            with self.source() as source:
                make_files(source, count, 0, per_folder=count)
                sample = f"0/{count // 2}"
                (source / sample).write_bytes(random.randbytes(110_000))
                times = [self.first_sample(source, sample) for _ in range(self.repeats)]
            work = f"first sample of {count:,} files in one folder"
            yield Figure(work, statistics.median(times), None, "under 1 s")

    def train(self) -> Iterator[Figure]:
        examples, count = REPOSITORY / "examples", self.scaled(60_000)
        job: list[Word] = [sys.executable, examples / "train.py", "--epochs", 3]
        with self.source() as source:
            run(sys.executable, examples / "make_images.py", source, "--count", count)
            slow = self.slow(source)
            direct_s, direct = timed(*job, source.parent, env=slow)
            through: list[Word] = [self.mayfly, "run", *self.start, "--dataset", source, "data"]
            # The job never touches the source, so it need not pay for the layer's checks.
            unslowed = ["env", "--unset=SLOW_SOURCE"]
            ours_s, ours = timed(*through, "--", *unslowed, *job, self.mount, env=slow)
        if ours.split()[-1] != direct.split()[-1]:
            sys.exit("training through Mayfly gave other weights")
        work = f"train on {count:,} images at 1 ms per operation"
        yield Figure(work, ours_s, direct_s, "at most 0.67x the time of reading directly")
        epochs = (re.findall(r"([\d.]+) s$", output, re.MULTILINE) for output in (ours, direct))
        for number, (our_epoch, their_epoch) in enumerate(zip(*epochs, strict=True), 1):
            yield Figure(f"  epoch {number}", float(our_epoch), float(their_epoch), "")

    def drain(self) -> Iterator[Figure]:
        count, folders = self.scaled(1_000_000), self.scaled(8000)
        name = ["--name", f"bench-{os.getpid()}"]

        def job(script: str) -> list[Word]:
            python: list[Word] = [
                sys.executable,
                "-c",
                f"import os, sys; os.chdir(sys.argv[1])\n{script}",
            ]
            return [self.mayfly, "exec", *name, "--node", 1, "--", *python, self.mount / "out"]

        with self.source() as out, ThreadPoolExecutor() as background:
            make_files(out, count, 0)
            options: list[Word] = ["--stage-in", out, "out", "--drain", "out", out]
            run(self.mayfly, "up", *name, *self.start, "--memory", f"{MEMORY_MEBIBYTES}M", *options)
            try:
                nodes = json.loads(run(self.mayfly, "status", *name, "--json"))["nodes"]
                pids, peak = [node["pid"] for node in nodes], 0
                first = background.submit(timed, self.mayfly, "drain", *name, "--wait")
                while wait([first], timeout=0.1).not_done:
                    peak = max(peak, *map(private_mebibytes, pids))
                yield Figure(
                    f"drain: first look at {count:,} old files", first.result()[0], None, ""
                )

                delays = []
                for number in range(self.repeats):
                    run(*job(f"open('0/new-{number}', 'x').close()"))
                    started = time.monotonic()
                    while not (out / f"0/new-{number}").exists():
                        time.sleep(0.005)
                    delays.append(time.monotonic() - started)
                yield Figure("  a new file arrives", statistics.median(delays), None, "under 2 s")

                before = cpu_seconds(pids)
                run(*job(f"for n in range({folders}): os.mkdir(f'new-{{n}}')"))
                run(self.mayfly, "drain", *name, "--wait")
                yield Figure(
                    f"  CPU for {folders:,} new folders", cpu_seconds(pids) - before, None, ""
                )

                time.sleep(self.scale * IDLE_SECONDS)
                before = cpu_seconds(pids)
                time.sleep(self.scale * IDLE_SECONDS)
                peak = max(peak, *map(private_mebibytes, pids))
                goal = f"none; the largest daemon took {peak} of {MEMORY_MEBIBYTES} MiB"
                work = f"  CPU in {self.scale * IDLE_SECONDS:g} idle seconds"
                yield Figure(work, cpu_seconds(pids) - before, None, goal)
            finally:
                run(self.mayfly, "down", *name, "--discard")


def show(figure: Figure) -> None:
    baseline = " " * 17
    if figure.baseline_s:
        baseline = f"{figure.baseline_s:7.2f} s {figure.mayfly_s / figure.baseline_s:6.2f}x"
    print(f"{figure.work:48} {figure.mayfly_s:7.2f} s {baseline}  {figure.goal}", flush=True)


def main() -> None:
    parts = {"small": Bench.small, "large": Bench.large, "first": Bench.first, "train": Bench.train}
    parts["drain"] = Bench.drain
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--mayfly", type=Path, default=REPOSITORY / "target/release/mayfly")
    parser.add_argument("--folder", type=Path, help="on the disk to measure; needs 9 GiB")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies counts and sizes")
    parser.add_argument("--repeats", type=int, default=3, help="runs of which the median counts")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    if not shutil.which(arguments.mayfly):
        parser.error(f"{arguments.mayfly} is missing: run `cargo build --release`")

    figures = []
    print(f"{'':48} {'Mayfly':>9} {'baseline':>9} {'ratio':>7}  goal")
    with tempfile.TemporaryDirectory(prefix="mayfly-bench-", dir=arguments.folder) as folder:
        bench = Bench(arguments.mayfly, Path(folder).resolve(), arguments.scale, arguments.repeats)
        for name in arguments.only:
            for figure in parts[name](bench):
                show(figure)
                figures.append(asdict(figure))
    if arguments.json:
        arguments.json.write_text(json.dumps({"version": 1, "figures": figures}, indent=2) + "\n")


if __name__ == "__main__":
    main()
