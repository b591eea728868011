"""The programs of examples/, unmodified, on three nodes."""

import filecmp
import secrets
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import REPOSITORY, Instance, run
from harness.fronts import NEEDS_FUSE
from harness.trees import contents, make_files

EXAMPLES = REPOSITORY / "examples"
WORKLOADS = EXAMPLES / "workloads"
NODES = 3
TIMEOUT_S = 240
pytestmark = pytest.mark.timeout(TIMEOUT_S + 60)

# Nothing leaves the machine, and nothing starts more threads than there are cores.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": 1,
    "HF_HUB_OFFLINE": 1,
    "OMP_NUM_THREADS": 1,
    "TORCHINDUCTOR_COMPILE_THREADS": 1,
}


class Job:
    """Runs commands in one new dir of the mount, with temporary files and caches there too."""

    def __init__(self, instance, top):
        self.instance = instance
        self.directory = f"{top}/{secrets.token_hex(4)}"
        instance.shell(f'mkdir "{self.directory}"')

    def prefix(self, node):
        enter = f'cd "{self.directory}" && TMPDIR=$PWD HF_HOME=$PWD/hf exec "$@"'
        return [*self.instance.prefix(node), "sh", "-c", enter, "sh"]

    def run(self, *command, node=0):
        return run(*self.prefix(node), *command, env=OFFLINE, timeout=TIMEOUT_S).stdout

    def python(self, workload, *arguments, node=0):
        return self.run(sys.executable, WORKLOADS / workload, *arguments, node=node)


def together(function, values):
    with ThreadPoolExecutor(len(values)) as pool:
        return list(pool.map(function, values))


# With `both`, these programs use the shim; the behaviour suite covers what that mode adds.
@pytest.fixture(
    scope="module",
    params=[
        "preload",
        pytest.param("fuse", marks=NEEDS_FUSE),
        pytest.param("buffer", marks=pytest.mark.long),
    ],
)
def cluster(request, tmp_path_factory):
    """An instance, and the directory to work in: the mount, or a buffer with content in place."""
    if request.param != "buffer":
        with Instance(nodes=NODES, access=request.param) as instance:
            yield instance, "$MAYFLY_MOUNT"
        return
    source = tmp_path_factory.mktemp("buffer")
    make_files(source, 20, 1000, directories=4)
    with Instance("--buffer", source, nodes=NODES) as instance:
        yield instance, source
        left = instance.agent()(contents, source)
    assert contents(source) == left


@pytest.fixture
def job(cluster):
    return Job(*cluster)


@pytest.mark.timeout(300)  # One of them compiles C++, beside other tests.
@pytest.mark.parametrize("workload", ["checkpoints.py", "hugging_face.py", "compile_cache.py"])
def test_a_workload_passes_its_own_checks(job, workload):
    job.python(workload, node=1)


def test_developer_tools(job):
    job.run(WORKLOADS / "developer_tools.sh", node=2)


def test_data_formats_are_read_on_another_node(job):
    job.python("data_formats.py", "write", node=1)
    job.python("data_formats.py", "check", node=2)


def test_a_distributed_checkpoint_with_a_rank_on_each_node(job):
    workload = "distributed_checkpoint.py"
    together(lambda rank: job.python(workload, rank, NODES, node=rank), range(NODES))
    shards = [f"__{rank}_0.distcp" for rank in range(NODES)]
    assert sorted(job.run("ls", "-A", "step-1").split()) == [".metadata", *shards]


@pytest.mark.parametrize(("journal_mode", "nodes"), [("delete", [0, 1, 2]), ("wal", [1, 1, 1])])
def test_sqlite_hands_out_each_number_once(job, journal_mode, nodes):
    def take(count, node):
        return job.python("sqlite_queue.py", journal_mode, count, node=node).split()

    assert take(1, nodes[0]) == ["0"]
    taken = together(lambda node: take(20, node), nodes)
    assert sorted(int(number) for numbers in taken for number in numbers) == list(range(1, 61))


@pytest.mark.needs_root
def test_mpi_io_with_a_rank_on_each_node(job, tmp_path):
    program = tmp_path / "mpi_io"
    run("mpicc.mpich", "-Wall", "-Werror", "-o", program, WORKLOADS / "mpi_io.c")
    ranks = [word for node in range(NODES) for word in [":", "-n", 1, *job.prefix(node), program]]
    # An MPI launcher listens on every interface, so it gets a network of its own.
    alone = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    run(*alone, "mpiexec.mpich", "-hosts", "127.0.0.1", "-iface", "lo", *ranks[1:])
    assert int(job.run("stat", "--format=%s", "shared")) == NODES * 32 * 47008


DATASETS = """if True:
    import datasets, os, sys
    loaded = datasets.load_dataset("json", data_files="corpus.jsonl", split="train")
    if not os.path.exists(saved := os.environ["HF_HOME"] + "/saved"):
        loaded.save_to_disk(saved)
    shuffled = datasets.load_from_disk(saved).shuffle(seed=int(sys.argv[1]))
    print(sorted(shuffled["n"]) == list(loaded["n"]) != list(shuffled["n"]), len(shuffled))
"""


@pytest.mark.long
def test_the_hugging_face_cache_as_a_buffer_serves_one_job_after_another(mayfly, tmp_path):
    home = tmp_path / "hf"
    (tmp_path / "corpus.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(1000)))
    job = [mayfly, "run", "--nodes", 2, "--buffer", home, "--", sys.executable, "-c", DATASETS]
    prepared = []
    for seed in (1, 2):
        printed = run(*job, seed, env=OFFLINE | {"HF_HOME": home}, cwd=tmp_path, timeout=TIMEOUT_S)
        assert printed.stdout == "True 1000\n"
        [table] = home.glob("datasets/json/**/json-train.arrow")
        prepared.append(table.stat().st_ctime_ns)
    assert prepared[0] == prepared[1]
    assert len(list(home.glob("saved/cache-*.arrow"))) == 2


@pytest.fixture(scope="module")
def local_training(tmp_path_factory):
    """A directory with images, trained on where it is, and the digest of the weights."""
    directory = tmp_path_factory.mktemp("training")
    run(sys.executable, EXAMPLES / "make_images.py", directory / "data", "--count", 2000)
    printed = run(sys.executable, EXAMPLES / "train.py", directory, env=OFFLINE, timeout=TIMEOUT_S)
    return directory, printed.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    ("access", "staging", "start_method"),
    [
        ("preload", "--stage-in", "fork"),
        pytest.param("both", "--dataset", "spawn", marks=NEEDS_FUSE),
        pytest.param("fuse", "--dataset", "fork", marks=NEEDS_FUSE),
    ],
)
def test_training_gives_the_same_weights_as_on_a_local_disk(
    mayfly, local_training, tmp_path, access, staging, start_method
):
    local, weights = local_training
    mount, results = tmp_path / "bb", tmp_path / "results"
    start = ["--nodes", 4, "--access", access, "--mount", mount]
    stage = [staging, local / "data", "data", "--stage-out", "ckpt", results]
    train = [sys.executable, EXAMPLES / "train.py", mount, "--start-method", start_method]
    printed = run(mayfly, "run", *start, *stage, "--", *train, env=OFFLINE, timeout=TIMEOUT_S)

    assert printed.stdout.splitlines()[-1] == weights
    assert sorted(path.name for path in results.iterdir()) == ["epoch-1.pt", "epoch-2.pt"]
    assert filecmp.cmp(results / "epoch-2.pt", local / "ckpt/epoch-2.pt", shallow=False)
