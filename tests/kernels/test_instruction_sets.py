"""Other instruction sets give this processor's products, bit for bit. ARM's run under qemu: see .ci/set-up-arm."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding

from modules.kernels.tiles import ELEMENT_BYTES, INT8
from modules.models.quants import QUANT_TYPES
from modules.native import cpu
from tests.support.kernel_report import digests
from tests.support.requirements import lacking
from tests.support.servers import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def arm_python():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    installed = Path(os.environ.get("TILLER_ARM_FOLDER") or cache / "tiller/arm")
    if not (shutil.which("qemu-aarch64") and (installed / "ready").exists()):
        lacking("Python for ARM under qemu: .ci/set-up-arm")
    return ROOT / ".ci/arm-python"


def run(python, *arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "QEMU_"))}
    result = subprocess.run([python, *arguments], env=inherited | variables, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def checked_report(python, kinds, **variables):
    report = json.loads(run(python, "-m", "tests.support.kernel_report", *kinds, **variables))
    assert report["passes the self-check"]
    assert all(len(found) == 1 for found in report["digests"].values()), "a product depends on its batch"
    assert report["digests"] == {kind: digests(kind) for kind in kinds}
    return report


def test_neon_runs_every_kind(arm_python, tmp_path):
    report = checked_report(arm_python, [*ELEMENT_BYTES, *QUANT_TYPES], NUMBA_CACHE_DIR=str(tmp_path))
    assert report["instruction set"] == "Neon" and report["with sdot"] == [INT8, *QUANT_TYPES]


@pytest.mark.parametrize(
    "variables", [{"QEMU_CPU": "cortex-a72"}, {"NUMBA_CPU_FEATURES": "+neon"}], ids=["Raspberry Pi 4", "narrowed"]
)
def test_arm_without_sdot_gets_the_portable_code(arm_python, variables):
    program = "from modules.kernels.tiles import ISA; print(type(ISA).__name__)"
    assert run(arm_python, "-c", program, **variables) == "InstructionSet\n"


def runnable_x86():
    """Returns the instruction sets below AVX-512 VNNI that this processor can run, with their features."""
    host = binding.get_host_cpu_features() if cpu.AVX2 else {}
    needs = {
        "InstructionSet": "",
        "Avx2": "avx2",
        "AvxVnni": "avx2 avxvnni",
        "Avx512": "avx2 avx512f avx512bw avx512vl",
    }
    return [(name, features) for name, features in needs.items() if all(map(host.get, features.split()))]


@pytest.mark.parametrize(("name", "features"), runnable_x86())
def test_narrower_x86(tmp_path, name, features):
    """The portable code has VNNI's form of the tiles, so that form is run even where the processor lacks VNNI."""
    if not cpu.AVX2:
        pytest.skip("needs an x86 processor with AVX2")
    wanted = ",".join(f"+{feature}" for feature in f"avx fma f16c {features}".split())
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": wanted, "NUMBA_CACHE_DIR": str(tmp_path)}
    kinds = [INT8, "Q4_0", "Q2_K", "Q4_K", "Q6_K", "IQ1_M", "IQ2_XS", "IQ3_XXS", "IQ4_XS", "MXFP4", "NVFP4"]
    assert checked_report(sys.executable, kinds, **target)["instruction set"] == name
