"""Programs that start programs, with the shim alone: what they inherit and what they can run."""

import fcntl
import os
import socket
import subprocess

import pytest

from harness import compile_c
from harness.files import error_of, noise, range_lock, read, write

COPY_INPUT = r"""
#include <stdio.h>
int main(int count, char **words) {
    for (int byte; (byte = getchar()) != EOF;) putchar(byte);
    return count > 1 && !fopen(words[1], "w");
}
"""


@pytest.fixture(scope="module")
def static_cat(tmp_path_factory):
    """Copies its input, and then creates the file that its argument names."""
    return compile_c(COPY_INPUT, tmp_path_factory.mktemp("static") / "cat", "-static")


def test_children_share_one_offset(shared):
    shared.shell("{ echo shell; /bin/echo child; env -i /bin/echo bare; echo end; } > log")
    lines = shared.shell("{ read -r first; head -1; cat; echo $first; } < log", node=1)
    assert lines.split() == ["child", "bare", "end", "shell"]


def test_a_child_with_an_empty_environment_sees_the_mount(shared):
    assert shared.shell("echo text > bare; env -i /bin/sh -c '/bin/cat bare'") == "text\n"


def test_an_empty_node_directory_keeps_a_child_outside(shared):
    assert shared.shell("touch hidden; MAYFLY_NODE_DIR= ls $MAYFLY_MOUNT") == ""


def test_an_inherited_descriptor_keeps_its_access_mode(shared):
    program = "import fcntl, os; print(fcntl.fcntl(3, fcntl.F_GETFL) & ~0o100000); os.read(3, 1)"
    result = shared.exec("sh", "-c", f"python -c '{program}' 3>> $MAYFLY_MOUNT/mode", status=1)
    assert int(result.stdout) == os.O_WRONLY | os.O_APPEND
    assert "Bad file descriptor" in result.stderr


def test_a_vfork_child_leaves_its_parent_as_it_was(shared):
    def spawn():
        os.mkdir("elsewhere")
        with open("parent-log", "wb") as log:
            subprocess.run(["sh", "-c", "touch made; pwd"], stdout=log, cwd="elsewhere", umask=0o77)
            actions = [(os.POSIX_SPAWN_OPEN, log.fileno(), "spawned", os.O_CREAT, 0o600)]
            os.waitpid(os.posix_spawn("/bin/true", ["true"], {}, file_actions=actions), 0)
            log.write(b"end")
        modes = [os.stat(path).st_mode & 0o777 for path in ("elsewhere/made", "parent-log")]
        return read("parent-log").decode(), read("spawned"), modes

    assert shared.agent()(spawn) == (f"{shared.mount}/elsewhere\nend", b"", [0o600, 0o644])


def test_starting_children_costs_the_parent_no_memory(shared):
    def growth_in_pages():
        def size_after(children):
            for _ in range(children):
                subprocess.run(["/bin/true"], env={}, check=True)
            return int(read("/proc/self/statm").split()[0])

        before = size_after(5)
        return size_after(100) - before

    assert shared.agent()(growth_in_pages) < 100


def test_scripts_and_interpreters_in_the_mount(shared, tmp_path):
    outside = tmp_path / "outside"
    outside.write_text(f"#!{shared.mount}/bin/echo -n\n")
    outside.chmod(0o755)
    shared.shell(
        """mkdir bin; cp /bin/echo bin/
        printf '#!/bin/sh\\necho "$0" "$@"\\n' > bin/script
        printf '#!%s/bin/script one two\\n' "$PWD" > bin/nested
        echo 'echo no first line' > bin/plain
        chmod +x bin/*; touch bin/data""",
        node=1,
    )
    assert shared.shell("bin/script a 'b c'") == "bin/script a b c\n"
    assert shared.shell("bin/nested a") == f"{shared.mount}/bin/script one two bin/nested a\n"
    assert shared.shell("PATH=$PWD/bin:$PATH env plain") == "no first line\n"
    assert shared.shell(f"{outside} a") == f"{outside} a"
    assert shared.shell("for file in data none .; do env bin/$file || echo $?; done").split() == [
        "126",
        "127",
        "126",
    ]


def test_a_program_that_changed_runs_as_it_is_now(shared):
    shared.shell("cp /bin/echo tool", node=1)
    assert shared.shell("./tool /proc/self/exe") == "/proc/self/exe\n"
    shared.shell("cat /bin/readlink > tool", node=1)
    assert shared.shell("./tool /proc/self/exe") == f"{shared.mount}/tool\n"


def test_the_command_itself_may_be_in_the_mount(shared):
    shared.shell("cp /bin/echo command")
    assert shared.exec(shared.mount / "command", "ran", node=1).stdout == "ran\n"


@pytest.mark.parametrize("found_by", ["origin", "rpath", "variable"])
def test_a_program_is_linked_against_libraries_in_the_mount(shared, tmp_path, found_by):
    inner = compile_c("int inner(void) { return 7; }", tmp_path / "libinner.so", "-shared", "-fPIC")
    linking = [f"-L{tmp_path}", "-Wl,--no-as-needed", "-lm"]
    outer = compile_c(
        "int inner(void); int outer(void) { return 6 * inner(); }",
        tmp_path / "libouter.so",
        *["-shared", "-fPIC", *linking, "-linner", "-Wl,-rpath,$ORIGIN"],
    )
    top = shared.mount / found_by
    search = {"origin": "$ORIGIN/../lib", "rpath": f"{top}/lib", "variable": "/nowhere"}[found_by]
    main = compile_c(
        """#include <stdio.h>
        #include <stdlib.h>
        int outer(void);
        int main(void) {
            FILE *answer = fopen("answer", "w");
            fprintf(answer, "%d\\n", outer());
            return fclose(answer) || system("cat answer");
        }""",
        tmp_path / "main",
        *[*linking, "-louter", f"-Wl,-rpath,{search}"],
    )
    shared.shell(f"mkdir -p {top}/{{bin,lib}}; mv {inner} {outer} {top}/lib; cp {main} {top}/bin")
    command = {
        "origin": "bin/main",
        "rpath": main,
        "variable": f"LD_LIBRARY_PATH={top}/lib {main}",
    }[found_by]
    assert shared.shell(f"cd {top}; {command}", node=1) == "42\n"


def test_an_allocator_loads_beside_libraries_in_the_mount(shared):
    variables = "LD_PRELOAD=libjemalloc.so.2:$LD_PRELOAD LD_LIBRARY_PATH=$PWD"
    assert "libjemalloc" in shared.shell(f"{variables} cat /proc/self/maps")


def test_a_static_child_reads_and_writes_what_it_inherits(shared, static_cat):
    data = noise(3_000_001)
    shared.agent(1)(write, "input", data)
    shared.shell(f"{{ echo -n '<'; {static_cat}; echo -n '>'; }} < input > framed")
    shared.shell(f"{static_cat} < input > alone; cmp input alone")
    assert shared.agent(1)(read, "framed") == b"<" + data + b">"
    assert shared.agent(1)(read, "alone") == data


def test_a_static_child_appends(shared, static_cat):
    shared.shell("echo one > appended", node=1)
    shared.shell(f"echo two | {static_cat} >> appended; echo three >> appended")
    assert shared.shell("cat appended", node=1) == "one\ntwo\nthree\n"


def test_a_static_child_is_refused_a_file_that_would_be_lost(shared, static_cat):
    assert shared.shell(f"{static_cat} lost || echo refused") == "refused\n"


def test_with_fuse_a_static_child_has_the_working_directory(up, static_cat):
    both = up(access="both", nodes=1)
    assert both.shell(f"mkdir folder; cd folder; {static_cat} made; ls") == "made\n"


def test_a_descriptor_sent_over_a_socket_is_the_same_description(shared):
    sender, receiver = shared.agent(), shared.agent()
    server = receiver.keep(socket.socket, socket.AF_UNIX, socket.SOCK_DGRAM)
    receiver(lambda: server.bind("mailbox"))

    def send():
        file = os.open("sent", os.O_WRONLY | os.O_CREAT)
        os.write(file, b"one ")
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client:
            client.connect("mailbox")
            socket.send_fds(client, [b"x"], [file])
        return file

    sent = sender(send)
    (received,) = receiver(lambda: socket.recv_fds(server, 1, 1)[1])
    receiver(os.write, received, b"two ")
    sender(os.write, sent, b"three")
    receiver(os.close, received)
    sender(os.close, sent)
    assert shared.shell("cat sent", node=1) == "one two three"


def test_a_process_lock_survives_exec_until_the_file_is_closed(shared):
    program = """if True:
        import fcntl, os, sys
        file = os.open(os.environ["MAYFLY_MOUNT"] + "/locked", os.O_RDWR | os.O_CREAT)
        fcntl.lockf(file, fcntl.LOCK_EX)
        os.dup2(file, 9)
        os.set_inheritable(file, True)
        os.execvp("sh", ["sh", "-c", "echo; read _; exec 9>&-; echo; read _"])
    """
    other = shared.agent(1)

    def try_to_lock():
        with open("locked", "r+") as file:
            return error_of(range_lock, file.fileno(), fcntl.F_SETLK, fcntl.F_WRLCK)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*shared.prefix(), "python", "-c", program], **pipes) as holder:
        holder.stdout.readline()
        assert other(try_to_lock) == "EAGAIN"
        holder.stdin.write(b"\n")
        holder.stdout.readline()
        assert other(try_to_lock) is None
