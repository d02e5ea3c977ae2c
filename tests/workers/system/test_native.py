"""The C code's own tests, once more under AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import subprocess
import sys

from tests.rigs.paths import CHECKOUT

# The sanitizers cannot be linked statically.
COMPILER = """#!/bin/bash
for word; do [[ $word == -static ]] || words+=("$word"); done
exec cc -fsanitize=address,undefined -fno-sanitize-recover=all "${words[@]}"
"""
TESTS = (
    "tests/workers/blockserver/test_exports.py",
    "tests/workers/blockserver/test_direct_top.py",
    "tests/workers/blockserver/test_kept_layers.py",
    "tests/workers/blockserver/test_against_a_flat_array.py",
    "tests/workers/vmm/test_memory.py",
    "tests/workers/keeper/test_confine.py",
)


def test_under_sanitizers(tmp_path):
    (compiler := tmp_path / "cc").write_text(COMPILER)
    compiler.chmod(0o755)
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    env = os.environ | {"AENV_CACHE": str(tmp_path / "cache"), "CC": str(compiler)}
    build = "from aenv_workers.system.native import ensure_native; print(ensure_native())"
    built = subprocess.check_output([sys.executable, "-c", build], env=env, text=True).strip()
    assert b"__asan_report" in (tmp_path / built / "libaenv.so").read_bytes()
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-qsx", f"--basetemp={tmp_path / 'tests'}", *TESTS],
        env=env | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"},
        cwd=CHECKOUT,
        capture_output=True,
        text=True,
        timeout=800,
    )
    assert done.returncode == 0, done.stdout + done.stderr
