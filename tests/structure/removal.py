"""Make a copy of the daemon that lacks some features."""

import ast
import shutil
from pathlib import Path

import gpuferryd

#: Each feature's folders and files, as `docs/architecture.md` lists them.
FEATURES = {
    "leases": ["core/leases", "api/leases", "transports/link/leases"],
    "restarts": ["core/restarts", "api/restarts", "transports/link/restarts"],
    "prepared": ["core/prepared", "api/prepared", "api/local/ring/replays.py"],
    "ring": ["api/local/ring"],
    "kept_regions": ["core/memory/kept.py", "api/kept"],
    "files": ["devices/file"],
}


def copy_without(features, folder):
    """Put a `gpuferryd` in the folder. Only `main.py` is edited, and it only loses lines."""
    package = folder / "gpuferryd"
    shutil.copytree(Path(gpuferryd.__file__).parent, package)
    paths = [path for feature in features for path in FEATURES[feature]]
    for path in (package / it for it in paths):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    modules = ["gpuferryd." + path.removesuffix(".py").replace("/", ".") for path in paths]
    main = package / "main.py"
    main.write_text(_unwired(main.read_text(), features, modules))


def _unwired(source, features, modules):
    """Without its imports of those modules, each `_add_FEATURE`, and the lines that need those."""
    tree, gone = ast.parse(source), set()
    for it in list(tree.body):
        if isinstance(it, ast.ImportFrom):
            if any(f"{it.module}.".startswith(f"{module}.") for module in modules):
                gone.update(alias.name for alias in it.names)
                tree.body.remove(it)
        elif isinstance(it, ast.FunctionDef) and it.name.removeprefix("_add_") in features:
            gone.add(it.name)
            tree.body.remove(it)
    (wiring,) = (it for it in tree.body if getattr(it, "name", "") == "_add_features")
    for line in list(wiring.body):
        names = [it for it in ast.walk(line) if isinstance(it, ast.Name)]
        if any(name.id in gone for name in names):
            gone.update(name.id for name in names if isinstance(name.ctx, ast.Store))
            wiring.body.remove(line)
    return ast.unparse(tree)
