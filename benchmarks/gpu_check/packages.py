"""Makes a bare checkout runnable, on a machine that can download nothing."""

import os
import re
import subprocess
import sys
from importlib import invalidate_caches, metadata
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Too large to bring along. A CUDA build of torch brings `cuda`, which is cuda-bindings.
NEEDED = ["torch", "triton", "transformers", "pytest", "cuda"]


def requirements():
    """The least version of each package in requirements.txt, or "" for any."""
    text = Path(__file__).with_name("requirements.txt").read_text()
    return dict(re.findall(r"^([\w-]+)(?:>=([\d.]+))?", text, re.MULTILINE))


def missing_packages():
    missing = [name for name in NEEDED if not find_spec(name)]
    for name, least in requirements().items():
        try:
            if _numbers(metadata.version(name)) < _numbers(least):
                missing.append(f"{name}>={least}")
        except metadata.PackageNotFoundError:
            missing.append(name)
    return missing


def use_the_checkout(timeout):
    """Puts its packages on the path, and any wheels that `make gpu-wheels` has left."""
    paths = [ROOT / room for room in (".", "protos", "router", "shard", "kernels")]
    if missing_packages() and (wheels := sorted(ROOT.glob("build/wheels/*.whl"))):
        paths.append(ROOT / "build/site")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
        pip += ["--disable-pip-version-check", "--upgrade", "--target", paths[-1]]
        subprocess.run([*pip, *wheels], check=True, timeout=timeout)
    sys.path[:0] = map(str, paths)
    invalidate_caches()
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join([*map(str, paths), *inherited])


def _numbers(version):
    return [int(number) for number in re.findall(r"\d+", version)]
