import ast

from qmtl import files

# Each may import only from those before it.
LAYERS = """
errors files console interrupts cluster status hardware fast_cpu hosting names recipes quantum cognition metrics
tasks data encoders models saving inference exporting datamodule evaluation report training parsing config jobs
run studies api cli __main__ data_modules
"""


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_run_one_way():
    order, upward = LAYERS.split(), []
    for path in set(files.PACKAGE.rglob("*.py")) - {files.PACKAGE / "__init__.py"}:
        later = order[order.index(path.relative_to(files.PACKAGE).parts[0].removesuffix(".py")) + 1 :]
        ours = (name.removeprefix("qmtl.") for name in imported(path) if name.startswith(("qmtl.", "data_modules")))
        upward += [(path.name, name) for name in ours if name.split(".")[0] in later]
    assert not upward
