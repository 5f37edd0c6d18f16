"""Checks oslo on this machine's GPUs with the torch that is here, without a network, and writes one report."""

import argparse
import hashlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from tools.gpu import bundle, report, running
from tools.gpu.bundle import ROOT
from tools.gpu.parts import BUILD, SECONDS, Part, parts, select

SITE = ROOT / "build/gpu-check/site"


def environment_for(device: str) -> dict[str, str]:
    """The environment of every part. The bundle's packages, if there is one, come before the machine's own."""
    paths = [ROOT]
    if (bundle.FOLDER / bundle.MANIFEST).is_file():
        bundle.unpack(bundle.FOLDER, SITE)
        paths.append(SITE)
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([*map(str, paths), *inherited]),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "HF_HUB_OFFLINE": "1",
        "USE_HUB_KERNELS": "0",  # which plain transformers would download
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OSLO_SHARE_GPUS": "1",
        "OSLO_TEST_DEVICE": device,
        "OSLO_BUILD_FOR_HOST": "1",
        "OSLO_BUILD_CUDA": str(int(device == "cuda")),
    }
    if device == "cpu":  # where Triton's interpreter runs Liger's kernels
        return environment | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    environment.pop("TORCH_CUDA_ARCH_LIST", None)  # a container's may list a dozen
    return {"NCCL_DEBUG": "WARN"} | environment


def describe_machine(device: str, environment: dict[str, str]) -> dict[str, str]:
    command = [sys.executable, "-m", "tools.gpu.machine", device]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=SECONDS)
    if result.returncode:
        raise ValueError(result.stderr.strip())
    return json.loads(result.stdout.splitlines()[-1]) | {"oslo's source": source_digest()}


def source_digest() -> str:
    """A copied folder need not be a git repository."""
    paths = sorted([*ROOT.glob("oslo/**/*.py"), *ROOT.glob("csrc/**/*.*")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def run_parts(
    chosen: list[Part],
    available: list[Part],
    output: Path,
    machine: dict[str, str],
    environment: dict[str, str],
    limit: float = SECONDS,
    deadline: float = math.inf,
    jobs: int = 1,
) -> bool:
    """Whether all the chosen parts pass. The report is written again after each, with those of earlier runs.

    Args:
        limit, deadline, jobs: as in `running.Conditions`.
    """
    folder = output / "parts"
    folder.mkdir(parents=True, exist_ok=True)
    setting = hashlib.sha256(json.dumps(machine).encode()).hexdigest()
    have_passed = True
    with closing(running.run(chosen, running.Conditions(folder, environment, setting, jobs, limit, deadline))) as ended:
        for part, result in ended:
            if result:
                result.save(folder, part.name)
            outcome = f"{result.status:<10}{result.seconds:5.0f} s" if result else "not run: the deadline is near"
            print(f"{part.name:<28}{outcome}", flush=True)
            have_passed &= result is not None and result.status == running.PASSED

            results = {one.name: running.Result.load(folder, one.name) for one in available}
            (output / "report.md").write_text(report.render(machine, results, setting))
    return have_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="in the order to run them; by default all. The build comes first")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu is a small rehearsal")
    parser.add_argument("--output", type=Path, default=ROOT / "outputs/gpu-check", help="the report's folder")
    parser.add_argument("--deadline", type=float, default=math.inf, help="seconds, after which it has ended")
    options = parser.parse_args()
    if not options.deadline > running.GRACE_SECONDS:
        parser.error(f"--deadline must be more than the {running.GRACE_SECONDS} seconds that ending a part may take.")
    deadline = time.monotonic() + options.deadline
    output = options.output.absolute()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the running part is ended too

    available = [BUILD, *parts(options.device, output / "parts")]
    try:
        chosen = select(available, ["build", *options.parts]) if options.parts else available
        environment = environment_for(options.device)
        machine = describe_machine(options.device, environment)
    except ValueError as error:
        sys.exit(str(error))
    if machine["unmet requirements"] != "none":
        print(f"warning: {machine['unmet requirements']}. docs/gpu.md says how to bring packages.", file=sys.stderr)
    jobs = max(1, (os.cpu_count() or 1) - 1)
    print(f"Running {len(chosen)} parts. Each is named as it ends.", flush=True)
    have_passed = run_parts(chosen, available, output, machine, environment, deadline=deadline, jobs=jobs)
    print(f"The report is {output / 'report.md'}")
    sys.exit(not have_passed)


if __name__ == "__main__":
    main()
