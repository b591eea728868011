"""The patcher, in real processes on each glibc. The programs are in tests/programs."""

import platform
import re
import shutil
import sys
from pathlib import Path

import pytest

from harness import REPOSITORY, Instance, compile_c, run

PROGRAMS = REPOSITORY / "tests/programs"
# scripts/test puts these beside the tests' Python.
GLIBCS = Path(sys.prefix) / "glibc"
MACHINE = platform.machine()
OWN_PROGRAMS = PROGRAMS / MACHINE
LOADER = {"x86_64": "/lib64/ld-linux-x86-64.so.2", "aarch64": "/lib/ld-linux-aarch64.so.1"}[MACHINE]
CONDA_SYSROOT = f"{MACHINE}-conda-linux-gnu/sysroot"
GLIBC_DIRS = {
    "2.28": GLIBCS / "2.28" / CONDA_SYSROOT / "lib64",
    "2.41": Path(sys.prefix) / f"debian/trixie/usr/lib/{MACHINE}-linux-gnu",
}
if MACHINE == "x86_64":
    GLIBC_DIRS["2.34"] = GLIBCS / "2.34" / CONDA_SYSROOT / "lib64"
each_glibc = pytest.mark.parametrize("glibc", ["system", *GLIBC_DIRS])


@pytest.fixture(scope="module")
def node(mayfly):
    """An instance with the file that the programs look for."""
    with Instance(nodes=1) as instance:
        instance.shell("printf hello > hello")
        yield instance


@pytest.fixture(scope="module")
def shim(node):
    return node.exec("printenv", "LD_PRELOAD").stdout.strip()


@pytest.fixture
def build(tmp_path):
    """Builds a program of tests/programs, to run on the given glibc."""

    def build(name, *flags, glibc="system"):
        if glibc != "system":
            oldest, directory = GLIBCS / "2.28" / CONDA_SYSROOT, GLIBC_DIRS[glibc]
            assert directory.is_dir(), f"{directory} is missing: run `scripts/test install`"
            # The system's unwinder needs the system's glibc; conda's runs on all.
            unwinder = tmp_path / "libgcc_s.so.1"
            if not unwinder.exists():
                unwinder.symlink_to(Path(sys.prefix) / "lib" / unwinder.name)
            flags += (
                f"--sysroot={oldest}",
                f"-B{oldest}/usr/lib64",
                *(f"-L{path}" for path in (oldest / "usr/lib64", oldest / "lib64", tmp_path)),
                f"-Wl,--dynamic-linker={directory}/{Path(LOADER).name}",
                f"-Wl,--disable-new-dtags,-rpath={directory}:{tmp_path}",
            )
        # Lazy binding would need more of a signal stack than anything under test.
        common = [f"-I{PROGRAMS}", "-s", "-Wl,-z,now", "-ldl"]
        source = next(it for it in (PROGRAMS, OWN_PROGRAMS) if (it / f"{name}.c").exists())
        return compile_c(source / f"{name}.c", tmp_path / name, *flags, *common)

    return build


def passes(node, program, *arguments, prefix=()):
    """Runs a program, which checks itself."""
    assert node.exec(*prefix, program, node.mount / "hello", *arguments).stderr == ""


@pytest.mark.parametrize("linking", ["-pie", "-no-pie"])
def test_awkward_sites_in_a_program(node, build, linking):
    passes(node, build("sites", OWN_PROGRAMS / "sites.S", linking))


def test_awkward_sites_in_a_library(node, build, tmp_path):
    run("gcc", "-shared", "-s", "-o", tmp_path / "sites.so", OWN_PROGRAMS / "sites.S")
    passes(node, build("sites", tmp_path / "sites.so"))


def test_the_programs_fail_without_the_shim(node, build):
    assert (
        "== 0"
        in run(build("sites", OWN_PROGRAMS / "sites.S"), node.mount / "hello", status=1).stderr
    )


def test_a_site_that_cannot_be_patched_is_reported(node, build):
    # Without unwind tables, nothing tells where a stripped program's instructions start.
    no_tables = ["-fno-asynchronous-unwind-tables", "-fno-unwind-tables"]
    program = build("sites", OWN_PROGRAMS / "sites.S", *no_tables)
    trace = node.exec("env", "MAYFLY_TRACE=1", program, node.mount / "hello", status=1).stderr
    assert re.findall(r'"(.*)" has a system call that cannot be patched', trace) == [str(program)]


@each_glibc
def test_glibc_has_no_site_that_cannot_be_patched(node, build, glibc):
    program = build("registers", glibc=glibc)
    trace = node.exec("env", "MAYFLY_TRACE=1", program, node.mount / "hello").stderr
    assert "access" in trace
    assert "cannot be patched" not in trace


@each_glibc
def test_registers_flags_and_red_zone_are_kept(node, build, glibc):
    passes(node, build("registers", glibc=glibc))


@each_glibc
def test_threads_fork_vfork_clone_and_exec(node, build, glibc):
    passes(node, build("processes", glibc=glibc))


@each_glibc
def test_signal_handlers(node, build, glibc):
    # On aarch64 the PLT has no unwind tables.
    passes(node, build("signals", "-fno-plt", glibc=glibc))


@each_glibc
def test_pthread_cancel_unwinds(node, build, glibc, tmp_path):
    passes(node, build("cancel", "-fexceptions", glibc=glibc), tmp_path / "fifo")


def test_cpp_exceptions_cross_patched_calls(node, tmp_path):
    program = tmp_path / "exceptions"
    run("g++", "-O1", "-pthread", "-o", program, PROGRAMS / "exceptions.cc")
    passes(node, program)


@each_glibc
def test_libraries_are_patched_before_their_constructors(node, build, glibc):
    plugin = build("plugin", "-shared", "-fPIC", glibc=glibc)
    passes(node, build("loading", glibc=glibc), plugin)


def test_a_library_on_the_mount_is_patched(node, build):
    plugin = node.mount / "plugin.so"
    node.exec("cp", build("plugin", "-shared", "-fPIC", "-Wl,--build-id=none"), plugin)
    passes(node, build("loading"), plugin)


def test_a_dependency_is_patched_before_its_constructor(node, build, tmp_path):
    main = "extern long found_by_constructor; int main() { return found_by_constructor != 0; }"
    passes(node, compile_c(main, tmp_path / "main", build("plugin", "-shared", "-fPIC")))


def test_patching_while_threads_run(node, build):
    threads = build("early_threads", "-shared", "-fPIC", glibc="2.28")
    program = build("sites", OWN_PROGRAMS / "sites.S", "-Wl,--no-as-needed", threads, glibc="2.28")
    node.shell(f"for _ in {{1..20}}; do {program} $PWD/hello; done")


def test_patching_leaves_the_protection_of_code_as_it_was(node, build):
    """Debian 13 has BTI on aarch64, which shows as the flag `bt`."""
    loader = GLIBC_DIRS["2.41"] / Path(LOADER).name
    words = [loader, "--library-path", loader.parent, "/bin/cat", "/proc/self/smaps"]
    code = r"r-xp .*/libc.so.6\n(?s:.*?)VmFlags:(.*)"
    usual, patched = (re.findall(code, it.stdout) for it in (run(*words), node.exec(*words)))
    assert [set(flags.split()) - {"ac"} for flags in patched] == [set(usual[0].split())]
    assert ("bt" in usual[0].split()) == (MACHINE == "aarch64")


def test_a_library_beyond_the_reach_of_the_shim(node, build, tmp_path):
    (tmp_path / "zeros.s").write_text('.comm zeros, 3 << 30\n.section .note.GNU-stack, ""\n')
    run("gcc", "-shared", "-nostdlib", "-o", tmp_path / "zeros.so", tmp_path / "zeros.s")
    passes(node, build("processes", "-Wl,--no-as-needed", tmp_path / "zeros.so"))


def test_a_program_started_through_ld_so(node, build):
    plugin = build("plugin", "-shared", "-fPIC")
    passes(node, build("loading"), plugin, prefix=[LOADER])


@pytest.mark.parametrize("allocator", ["libjemalloc.so.2", "libtcmalloc_minimal.so.4"])
@pytest.mark.parametrize("order", ["{shim}:{allocator}", "{allocator}:{shim}"])
def test_allocators_in_either_preload_order(node, build, shim, allocator, order):
    preload = "LD_PRELOAD=" + order.format(shim=shim, allocator=allocator)
    passes(node, build("processes"), prefix=["env", preload])


def test_a_second_copy_of_the_shim_does_no_harm(node, build, shim, tmp_path):
    copy = shutil.copy(shim, tmp_path)
    for preload in (f"{shim}:{copy}", f"{copy}:{shim}", copy):
        passes(node, build("processes"), prefix=["env", f"LD_PRELOAD={preload}"])


def test_the_shim_needs_only_an_old_glibc(shim):
    headers = run("objdump", "--private-headers", "--dynamic-syms", shim).stdout
    assert set(re.findall(r"NEEDED +(\S+)", headers)) == {"libc.so.6"}
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= 28


def test_the_shim_uses_no_register_that_the_hook_does_not_save(shim):
    code = run("objdump", "--disassemble", "--no-show-raw-insn", shim).stdout
    saved, unsaved = {
        "x86_64": ("%xmm15", r"\tv\w+ .*|.*%(?:[yz]?mm\d|st\b|k\d).*"),
        "aarch64": ("q31", r".*\t(?:msr\tfpcr|smstart).*"),
    }[MACHINE]
    assert saved in code
    assert re.findall(unsaved, code) == []


def test_the_shims_memory_routines(build):
    run(build("memory", PROGRAMS / "memory.S", "-fno-builtin"))
