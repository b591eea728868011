"""The daemon's modules depend only on those below them in docs/architecture.md."""

import re
from pathlib import Path

TOP = Path(__file__).parent.parent
SOURCE = TOP / "daemon/src"


def ranks():
    """Each module's row in the table. Modules of one row do not know of each other."""
    page = (TOP / "docs/architecture.md").read_text()
    table = page.split("| Module | Job |\n|---|---|\n")[1].split("\n\n")[0]
    rows = [re.findall(r"`(\w+)`", row.split("|")[1]) for row in table.splitlines()]
    return {module: rank for rank, row in enumerate(rows) for module in row}


def sources():
    """Each file's module, name and code, without comments and tests."""
    for path in sorted(SOURCE.rglob("*.rs")):
        name = path.relative_to(SOURCE)
        if name.stem not in ("lib", "tests"):
            code = re.split(r"#\[cfg\(test\)\]\nmod tests \{", path.read_text())[0]
            yield name.parts[0].removesuffix(".rs"), str(name), re.sub(r"//.*", "", code)


def members_of_node():
    """The module behind each of the node's methods and fields."""
    owners = {}
    for module, _, code in sources():
        for block in re.findall(r"^impl Node \{$.*?^\}$", code, re.S | re.M):
            for method in re.findall(r"^    pub\S* (?:async )?fn (\w+)", block, re.M):
                owners[method + "("] = module
    node = (SOURCE / "node.rs").read_text()
    for module, names in re.findall(r"^use crate::(\w+)::(.*);", node, re.M):
        for field, kind in re.findall(r"^    pub\(crate\) (\w+): (\w+)", node, re.M):
            if kind in re.findall(r"\w+", names):
                owners[field] = module
    return owners


def modules_named(code):
    yield from re.findall(r"\bcrate::(\w+)", code)
    for group in re.findall(r"\bcrate::\{(.*?)\};", code, re.S):
        yield from re.findall(r"(?:^|,)\s*(\w+)", re.sub(r"\{.*?\}", "", group, flags=re.S))


def members_used(code):
    """`self` is the node only in its own `impl` blocks."""
    blocks = re.findall(r"^impl (?:\S+ for )?Node \{$.*?^\}$", code, re.S | re.M)
    yield from re.findall(r"\bself\s*\.(\w+\(?)", "".join(blocks))
    yield from re.findall(r"\b(?:node\s*\.|Node::)(\w+\(?)", code)


def test_the_table_has_every_module():
    assert {module for module, _, _ in sources()} == {*ranks(), "node"}


def test_dependencies_point_down():
    rank, owners = ranks(), members_of_node()
    assert owners["cache"] == owners["commit("] == "cache"
    upward = set()
    for module, name, code in sources():
        uses = [(used, used) for used in modules_named(code)]
        uses += [(owners[used], used) for used in members_used(code) if used in owners]
        for used, what in uses:
            if "node" not in (module, used) and used != module and rank[used] <= rank[module]:
                upward.add(f"{name} uses {used}: {what}")
    assert not upward, "\n".join(sorted(upward))
