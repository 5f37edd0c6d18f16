"""The machinery of `make gpu-bundle` and `make gpu-check`, on stand-ins for the parts and the wheels."""

import json
import math
import os
import re
import sys
import time
import zipfile

import pytest

from tests.support.serving import have_ended, wait_until
from tools.gpu import bundle, check, parts, running
from tools.gpu.parts import Part

MACHINE = {"GPUs": "a stand-in"}


def script(name, source, figures=None):
    return Part(name, ["-Sc", source], figures)


def benchmark(folder, side, speed):
    rows, formats = {side: {"tokens/s": speed, "MFU": 0.25}}, {"tokens/s": "{:.0f}", "MFU": "{:.1%}", "note": "{}"}
    path, figures = folder / f"{side}.json", json.dumps({"rows": rows, "formats": formats})
    return script(f"train-8b-{side}", f"open({str(path)!r}, 'w').write({figures!r})", path)


def report_of(folder, chosen, available=None, machine=MACHINE, limit=60, deadline=math.inf):
    has_passed = check.run_parts(chosen, available or chosen, folder, machine, dict(os.environ), limit, deadline)
    return has_passed, (folder / "report.md").read_text()


def test_it_carries_on_after_a_failure_and_reports_it(tmp_path):
    silent = script("silent", "", tmp_path / "never.json")
    has_passed, report = report_of(tmp_path, [script("bad", "1 / 0"), silent, benchmark(tmp_path, "oslo", 7)])
    assert not has_passed and "Passed: 1. Failed: 2. Not run: 0." in report
    assert "| bad | FAILED |" in report and "ZeroDivisionError" in report and "| silent | FAILED |" in report
    assert "| oslo | 7 | 25.0% |" in report


def test_a_part_that_hangs_is_ended_with_its_ranks(tmp_path):
    source = "import os, time\nif child := os.fork(): print('rank', child, flush=True)\ntime.sleep(100)"
    has_passed, report = report_of(tmp_path, [script("hangs", source)], limit=2)
    assert not has_passed and "| hangs | TIMED OUT |" in report
    wait_until(lambda: have_ended([int(re.search(r"^rank (\d+)", report, re.MULTILINE)[1])]), 10)


def test_a_deadline_cuts_one_part_short_and_leaves_the_rest_out(tmp_path):
    chosen = [script("slow", "import time; time.sleep(100)"), script("late", "")]
    has_passed, report = report_of(tmp_path, chosen, deadline=time.monotonic() + running.GRACE_SECONDS + 1)
    assert not has_passed and "| slow | CUT SHORT |" in report and "| late | not run |" in report


def test_tests_run_side_by_side_and_a_benchmark_alone(tmp_path):
    def meeting(own, other):
        source = f"import os, time\nos.mkdir({str(tmp_path / own)!r})\n"
        source += f"while not os.path.exists({str(tmp_path / other)!r}): time.sleep(0.01)"
        return script(own, source)._replace(runs_alone=False)

    after_both = script(
        "alone", f"import os; assert all(os.path.exists(f'{tmp_path}/parts/{{name}}.json') for name in 'ab')"
    )
    chosen = [meeting("a", "b"), meeting("b", "a"), after_both]
    assert check.run_parts(chosen, chosen, tmp_path, MACHINE, dict(os.environ), limit=20, jobs=3)


def test_separate_runs_add_up_to_one_report_that_marks_what_is_stale(tmp_path):
    available = ours, theirs = benchmark(tmp_path, "oslo", 7), benchmark(tmp_path, "eager", 5)
    has_passed, report = report_of(tmp_path, [ours], available)
    assert has_passed and "| train-8b-eager | not run |" in report
    report = report_of(tmp_path, [theirs], available)[1]
    assert "| oslo | 7 | 25.0% |\n| eager | 5 | 25.0% |" in report and "other source" not in report
    assert report_of(tmp_path, [theirs], available, {"GPUs": "another"})[1].count("other source") == 1


def test_parts_run_in_the_order_asked_and_name_files_that_exist(tmp_path):
    available = parts.parts("cuda", tmp_path)
    chosen = [part.name for part in parts.select(available, ["decode-1b-oslo", "train-8b", "kernels"])]
    assert chosen == ["decode-1b-oslo", *(f"train-8b-{side}" for side in parts.TRAINING_SIDES), "kernels"]
    in_rounds = parts.select(available, list(parts.ROUNDS))
    assert in_rounds == available[: len(in_rounds)] and len(in_rounds) == sum(map(len, parts.ROUNDS.values()))
    with pytest.raises(ValueError, match="no part 'kernel'"):
        parts.select(available, ["kernel"])
    named = {word for part in available for word in part.arguments if word.startswith(("tests/", "benchmarks/"))}
    assert all((bundle.ROOT / path).exists() for path in named)
    assert {f"tests/gpu/{path.name}" for path in bundle.ROOT.glob("tests/gpu/test_*.py")} <= named


def test_every_wheel_of_the_bundle_has_a_pinned_version():
    def normal(name):
        return name.lower().replace("_", "-")

    pinned = {normal(line.partition("==")[0]) for line in (bundle.ROOT / "constraints.txt").read_text().splitlines()}
    assert not [name for name in bundle.WHEELS + bundle.SOURCE_ONLY if "==" not in name and normal(name) not in pinned]


def write_bundle(folder, module, python_version):
    with zipfile.ZipFile(folder / f"{module}.whl", "w") as wheel:
        wheel.writestr(f"{module}.py", "")
    manifest = {"python": python_version, "machine": os.uname().machine, "wheels": [f"{module}.whl"]}
    (folder / bundle.MANIFEST).write_text(json.dumps(manifest))


def test_a_new_bundle_replaces_the_unpacked_one_and_another_pythons_is_refused(tmp_path):
    version = "{}.{}".format(*sys.version_info)
    for module in ("old", "new"):
        write_bundle(tmp_path, module, version)
        bundle.unpack(tmp_path, tmp_path / "site")
        assert [path.stem for path in tmp_path.glob("site/*.py")] == [module]
    write_bundle(tmp_path, "new", "3.9")
    with pytest.raises(ValueError, match=f"make gpu-bundle GPU_PYTHON_VERSION={version}"):
        bundle.unpack(tmp_path, tmp_path / "site")


def test_bitsandbytes_keeps_only_the_library_of_one_cuda(tmp_path):
    path = tmp_path / "bitsandbytes.whl"
    names = ["a.py", *(f"libbitsandbytes_{kind}.so" for kind in ("cpu", "cuda130", "cuda128", "rocm70"))]
    with zipfile.ZipFile(path, "w") as wheel:
        for name in names:
            wheel.writestr(name, "")
    bundle.keep_one_cuda(path, "13.0")
    assert zipfile.ZipFile(path).namelist() == names[:3]
    with pytest.raises(ValueError, match=r"no library for CUDA 12\.8"):
        bundle.keep_one_cuda(path, "12.8")
