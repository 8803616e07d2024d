import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from jagline.configs.common.errors import UserError
from jagline.trainer.cli import doctor
from jagline.trainer.runtime import environment, repair
from jagline.trainer.runtime.environment import gpu_driver, installed_stack, problems
from jagline.trainer.runtime.repair import Step, repair_steps, run_pip

REDIRECT = ("fbgemm_gpu", "1.8.0+cpu")
CPU_WHEEL = ("fbgemm_gpu_cpu", "1.8.0")
CUDA_WHEEL = ("fbgemm_gpu", "1.8.0")
CPU = {"torch": "2.13.0+cpu", "cuda": None, "wheels": [REDIRECT, CPU_WHEEL], "on_disk": ("1.8.0", "cpu")}
CUDA = {"torch": "2.13.0", "cuda": "13.0", "wheels": [CUDA_WHEEL], "on_disk": ("1.8.0", "cuda")}
OVERWRITTEN = CPU | {"wheels": [CPU_WHEEL, CUDA_WHEEL], "on_disk": ("1.8.0", "cuda")}
OLDER = CUDA | {"torch": "2.11.0", "torchrec": "1.6.1", "on_disk": ("1.6.0", "cuda")}
NOTHING = {"torch": None, "cuda": None, "wheels": [], "on_disk": None, "torchrec": None}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def fake_site(folder, torch, cuda, wheels, on_disk, torchrec="1.8.0"):
    for name, version in [("torch", torch), ("torchrec", torchrec), *wheels]:
        if version:
            write(folder / f"{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
    if torch:
        write(folder / "torch/version.py", f"__all__ = ['cuda', 'hip']\ncuda: Optional[str] = {cuda!r}\nhip = 'no'\n")
    if on_disk:
        text = '\n{{\n    "version": "{}",\n    "target": "default",\n    "variant": "{}"\n}}\n'.format(*on_disk)
        write(folder / "fbgemm_gpu/docs/target.default.json.py", text)
    return installed_stack([str(folder)])


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """A machine without a GPU; call the result to give it one."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def install(script):
        write(tmp_path / "bin/nvidia-smi", f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin/nvidia-smi").chmod(0o755)

    return install


def test_the_metadata_says_what_the_real_packages_say():
    import fbgemm_gpu
    import torch

    stack = installed_stack()
    assert (stack.fbgemm, stack.fbgemm_build) == (fbgemm_gpu.__version__, fbgemm_gpu.__variant__)
    assert stack.torch_cuda == torch.version.cuda
    assert problems(stack) == []


@pytest.mark.parametrize(
    "site",
    [CPU, CUDA, CPU | {"wheels": [CPU_WHEEL]}, CPU | {"torch": "2.13.1", "cuda": "13.0"}, OLDER],
    ids=["cpu", "cuda", "no redirect", "cuda torch on a cpu", "an older set"],
)
def test_a_working_mix_passes(tmp_path, nvidia_smi, site):
    assert problems(fake_site(tmp_path, **site)) == []


@pytest.mark.parametrize(
    ("site", "message"),
    [
        (CPU | {"torch": "2.15.0"}, "torch 2.15.0 is installed, but jagline needs 2.11 to 2.14."),
        (OLDER | {"torchrec": "1.8.0"}, "torchrec 1.8.0 is installed, but torch 2.11 needs 1.6."),
        (CPU | {"torch": "2.130.0"}, "torch 2.130.0 is installed"),
        (CPU | {"torchrec": None}, "torchrec is not installed."),
        (CPU | {"wheels": [], "on_disk": None}, "FBGEMM is not installed."),
        (CPU | {"on_disk": ("1.9.0", "cpu")}, "FBGEMM 1.9.0 is installed, but torch 2.13 needs 1.8."),
        (CPU | {"on_disk": None}, "FBGEMM's files are gone"),
        (OVERWRITTEN, "CUDA build has overwritten its CPU build"),
        (OVERWRITTEN | {"wheels": [CUDA_WHEEL]}, "CUDA build is installed, and cannot load with torch 2.13.0+cpu"),
    ],
)
def test_a_wrong_mix_is_named(tmp_path, nvidia_smi, site, message):
    (problem,) = problems(fake_site(tmp_path, **site))
    assert message in problem


def test_a_cpu_fbgemm_is_wrong_only_where_torch_would_take_a_gpu(tmp_path, nvidia_smi, monkeypatch):
    stack = fake_site(tmp_path, **CPU | {"cuda": "13.0"})
    nvidia_smi("echo 'NVIDIA-SMI has failed'; exit 9")
    assert problems(stack) == []
    nvidia_smi("echo 580.65.06; echo 580.65.06")
    assert gpu_driver() == 580
    assert problems(stack) == ["torch would use this machine's GPU, but FBGEMM is a CPU build."]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert problems(stack) == []


TORCHREC = "install torchrec==1.8.0 torch==2.13.*"
REMOVE_BOTH = "uninstall --yes fbgemm-gpu fbgemm-gpu-cpu"
STAND_IN = "install --no-deps --upgrade --target SITE/fbgemm_gpu-1.8-without-driver fbgemm-gpu-cpu==1.8.0"
CUDA_13 = ["install torch===2.13.0", "install fbgemm-gpu===1.8.0"]
CUDA_12 = ["install torch==2.13.0+cu126", "install fbgemm-gpu==1.8.0+cu126"]


@pytest.mark.parametrize(
    ("site", "driver", "expected"),
    [
        (CPU, None, []),
        (CUDA, 580, []),
        (CUDA | {"cuda": "12.6"}, 580, []),
        (NOTHING, None, ["install torch==2.13.0+cpu", "install redirect.whl", TORCHREC]),
        (OLDER, 580, []),
        (
            CUDA | {"torch": "2.12.0"},
            580,
            ["uninstall --yes fbgemm-gpu", "install fbgemm-gpu===1.7.0", "install torchrec==1.7.0 torch==2.12.*"],
        ),
        (NOTHING, 580, [*CUDA_13, TORCHREC]),
        (NOTHING, 550, [*CUDA_12, TORCHREC]),
        (CPU | {"wheels": [CPU_WHEEL]}, None, ["install redirect.whl"]),
        (OVERWRITTEN, None, [REMOVE_BOTH, "install redirect.whl"]),
        (CUDA, None, [STAND_IN]),
        (CUDA | {"on_disk": ("1.7.0", "cuda")}, None, ["uninstall --yes fbgemm-gpu", CUDA_13[1], STAND_IN]),
        (CPU, 580, [CUDA_13[0], REMOVE_BOTH, CUDA_13[1], TORCHREC]),
        (CUDA, 550, [CUDA_12[0], "uninstall --yes fbgemm-gpu", CUDA_12[1], TORCHREC]),
        (CPU | {"cuda": "12.6"}, 580, [REMOVE_BOTH, CUDA_12[1]]),
    ],
)
def test_the_repair_fits_the_machine(tmp_path, site, driver, expected):
    steps = repair_steps(fake_site(tmp_path, **site), driver, lambda _: Path("redirect.whl"))
    assert [" ".join(step.arguments).replace(str(tmp_path), "SITE") for step in steps] == expected


def test_cpu_torch_falls_back_to_pytorchs_index(tmp_path):
    step = repair_steps(fake_site(tmp_path, **NOTHING), None, lambda _: Path("redirect.whl"))[0]
    assert step.fallback[:4] == [*step.arguments, "--index-url", f"{repair.PYTORCH_INDEX}/cpu"]


@pytest.mark.slow
def test_pip_takes_the_fallback_and_accepts_the_redirect_wheel(tmp_path):
    local = ["install", "--no-index", "--no-deps", "--target", str(tmp_path / "site")]
    absent = [*local, str(tmp_path / "absent-1-py3-none-any.whl")]
    run_pip(Step(absent, [*local, str(repair.write_redirect_wheel(tmp_path))]))
    assert installed_stack([str(tmp_path / "site")]).fbgemm == "1.8.0+cpu"
    with pytest.raises(UserError, match=r"(?s)pip failed.*absent-1"):
        run_pip(Step(absent))


def python_in(folder, code):
    variables = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True, timeout=60)


def importable_site(folder, torchrec_code):
    fake_site(folder, **CPU)
    write(folder / "torch/__init__.py", "")
    write(folder / "torchrec/__init__.py", torchrec_code)


def test_torchrec_is_imported_quietly_and_leaves_logging_as_it_was(tmp_path):
    importable_site(tmp_path, "import logging, warnings; logging.error('noise'); warnings.warn('noise')")
    code = """
import logging, sys
from jagline.trainer.runtime.environment import check_environment, import_torchrec
check_environment()
assert "torch" not in sys.modules
import_torchrec()
assert "torchrec" in sys.modules and not logging.getLogger().handlers
logging.getLogger("jagline").warning("heard")
"""
    result = python_in(tmp_path, code)
    assert (result.returncode, result.stderr) == (0, "heard\n")


def test_a_failed_import_becomes_one_message_with_the_remedy(tmp_path):
    importable_site(tmp_path, "raise OSError('Could not load this library') from OSError('libcudart.so.13: absent')")
    result = python_in(tmp_path, "from jagline.trainer.runtime.environment import import_torchrec; import_torchrec()")
    assert result.stderr.endswith(
        f"UserError: torchrec does not import: OSError: libcudart.so.13: absent. {environment.REMEDY}\n"
    )


def run_doctor(folder, monkeypatch, *arguments):
    for module in (doctor, repair):
        monkeypatch.setattr(module, "installed_stack", lambda: installed_stack([str(folder)]))
    monkeypatch.setenv("PYTHONPATH", str(folder))
    app = typer.Typer()
    app.command()(doctor.doctor)
    return CliRunner().invoke(app, arguments)


def test_doctor_explains_a_wrong_mix_and_fixes_it(tmp_path, nvidia_smi, monkeypatch):
    fake_site(tmp_path, **OVERWRITTEN)
    result = run_doctor(tmp_path, monkeypatch)
    assert "1.8.0 (CUDA build)" in result.stdout
    assert isinstance(result.exception, UserError)
    assert "overwritten" in str(result.exception) and "doctor --fix" in str(result.exception)

    commands = []

    def pip(step):
        commands.append(step.arguments[0])
        importable_site(tmp_path, "")

    monkeypatch.setattr(repair, "run_pip", pip)
    result = run_doctor(tmp_path, monkeypatch, "--fix")
    assert (result.exit_code, commands) == (0, ["uninstall", "install"])
    assert "1.8.0 (CPU build)" in result.stdout


def test_doctor_finds_a_library_that_does_not_load(tmp_path, nvidia_smi, monkeypatch):
    fake_site(tmp_path, **CPU)
    write(tmp_path / "fbgemm_gpu/__init__.py", "raise OSError('undefined symbol')")
    assert "fbgemm_gpu does not import: OSError: undefined symbol" in str(run_doctor(tmp_path, monkeypatch).exception)


def test_doctor_names_a_gpu_that_fbgemm_has_no_kernels_for(tmp_path, nvidia_smi, monkeypatch):
    fake_site(tmp_path, **CUDA)
    write(tmp_path / "fbgemm_gpu/__init__.py", "")
    gpus = ["Tesla T4, 7.5", "NVIDIA A10, 8.6", "NVIDIA H100, 9.0", "NVIDIA GeForce RTX 5090, 12.0"]
    gpus += ["NVIDIA B200, 10.0", "NVIDIA B300, 10.3"]
    listing = "; ".join(f"echo '{index}, GPU-{index}a, {gpu}'" for index, gpu in enumerate(gpus))
    nvidia_smi(f'case "$1" in *driver_version) echo 580.65;; *) {listing};; esac')

    def refusal(*targets):
        entries = b"".join(struct.pack("<H2xIQ12xI8xQ16x8x", kind, 64, 8, *target) for kind, *target in targets)
        fatbin = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries
        (tmp_path / "fbgemm_gpu/fbgemm_gpu_tbe_training_forward.so").write_bytes(b"\x7fELF" + fatbin + bytes(99))
        return str(run_doctor(tmp_path, monkeypatch).exception or "")

    cubins = (2, 80, 0x11), (2, 90, 0x100011), (2, 100, 0x100011)  # sm_80, sm_90a and sm_100a, as on PyPI
    message = refusal(*cubins)
    assert "Tesla T4 (compute capability 7.5): this build is for 8.0, 9.0 exactly, 10.0 exactly" in message
    assert "RTX 5090" in message and "B300" in message
    assert "A10" not in message and "H100" not in message and "B200" not in message
    assert "B300" not in refusal(*cubins, (2, 100, 0x11))
    assert "RTX 5090" not in refusal(*cubins, (1, 90, 0x11))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,GPU-2a")
    assert refusal(*cubins) == ""


@pytest.mark.skipif(environment.has_driver(), reason="needs a machine without the NVIDIA driver")
def test_a_login_node_gains_a_cpu_fbgemm_and_keeps_the_cuda_one(tmp_path, nvidia_smi, monkeypatch):
    fake_site(tmp_path, **CUDA)
    write(tmp_path / "torch/__init__.py", "")
    write(tmp_path / "torchrec/__init__.py", "import fbgemm_gpu")
    cuda_build = "import ctypes\ntry: ctypes.CDLL('libnvidia-ml.so.1')\nexcept OSError as e: raise OSError('no') from e"
    write(tmp_path / "fbgemm_gpu/__init__.py", cuda_build)
    code = "from jagline.trainer.runtime.environment import import_torchrec; import_torchrec()"
    for message in (python_in(tmp_path, code).stderr, str(run_doctor(tmp_path, monkeypatch).exception)):
        assert "has no NVIDIA driver" in message and "keeps the CUDA build" in message

    def pip(step):
        assert step.arguments[0] == "install"
        write(Path(step.arguments[step.arguments.index("--target") + 1], "fbgemm_gpu/__init__.py"), "")

    monkeypatch.setattr(repair, "run_pip", pip)
    result = run_doctor(tmp_path, monkeypatch, "--fix")
    assert result.exit_code == 0 and "1.8.0 (CUDA build)" in result.stdout
    assert python_in(tmp_path, code).returncode == 0

    # A GPU node shares these files, and must load the CUDA build.
    monkeypatch.setattr(environment, "has_driver", lambda: True)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    environment.prefer_loadable_fbgemm()
    assert sys.path[0] == str(tmp_path)


def test_a_process_of_jagline_turns_telemetry_off_before_any_library_can_read_it(tmp_path, monkeypatch):
    names = ("ORT_DISABLE_TELEMETRY", "MLFLOW_DISABLE_TELEMETRY")
    for name in names:
        monkeypatch.delenv(name, raising=False)
    imported = "{'onnxruntime', 'mlflow'} & sys.modules.keys()"
    code = f"import os, sys, jagline.trainer; print(*map(os.getenv, {names}), {imported})"
    assert python_in(tmp_path, code).stdout == "1 true set()\n"
