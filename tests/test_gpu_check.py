import os
import subprocess
import sys
from pathlib import Path

from flatsharp.measures import MEASURES

ABSENT = (
    "IPython ipykernel jupytext matplotlib nbclient pandas papermill pooch pyarrow pydantic "
    "PIL safetensors sklearn submitit torchmetrics torchvision tqdm yaml"
)


def gpu_check(*arguments, before="pass"):
    """Run the script with no GPU in sight, and without what a bare machine lacks."""
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({ABSENT.split()})); "
        f"from benchmarks import gpu_check; {before}; sys.exit(gpu_check.main())"
    )
    return subprocess.run(
        [sys.executable, "-c", code, *arguments],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )


def test_the_cpu_agrees_with_itself_and_a_broken_measure_fails_the_check():
    broken = "gpu_check.measures.loss_landscape = lambda *a, **k: [float('nan')]"
    done = gpu_check("--device", "cpu", "--models", "resnet18", "--no-compile", before=broken)
    lines = [line.split()[:3] for line in done.stdout.splitlines()]
    assert [line for line in lines if line[0] == "FAIL"] == [["FAIL", "resnet18", "landscape"]]
    assert all(["ok", "resnet18", name] in lines for name in [*MEASURES, "resumes", "bfloat16"])
    assert done.returncode == 1, done.stderr


def test_without_a_gpu_it_says_so():
    done = gpu_check()
    assert done.returncode == 2
    assert done.stderr.startswith("No GPU")
