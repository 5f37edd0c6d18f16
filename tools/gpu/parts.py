"""The parts of the check, most valuable first. Each is one command of this Python."""

from pathlib import Path
from typing import NamedTuple

SECONDS = 450  # that a part may take
OBJECTS = "build/gpu-check/objects"


class Part(NamedTuple):
    name: str
    arguments: list[str]
    figures: Path | None = None  # the JSON file that a benchmark writes
    runs_alone: bool = True  # tests mostly wait for the host, so several share the GPU


BUILD = Part("build", ["setup.py", "build_ext", "--inplace", "--build-temp", OBJECTS])

# Each is meant to take under nine minutes on one H100. The parts that are in none come after these.
ROUNDS = {
    "one-gpu": [
        *("kernels", "models", "packed-8b-oslo", "packed-8b-liger+compile"),
        *("train-8b-oslo", "train-8b-liger+compile"),
    ],
    "ranks": ["tensor", "pipeline", "data", "context-and-experts", "saving"],
    "jobs": ["families", "qlora", "serving", "serve-8b", "trainers", "grpo-1b", "plan"],
}
TESTS = {
    "kernels": ["tests/gpu/test_kernels.py", "tests/kernels"],
    "models": ["tests/gpu/test_models.py", "tests/fusion/test_devices.py"],
    "tensor": ["tests/gpu/test_tensor.py"],
    "pipeline": ["tests/gpu/test_pipeline.py"],
    "data": ["tests/gpu/test_data.py"],
    "context-and-experts": ["tests/gpu/test_context_and_experts.py"],
    "saving": ["tests/gpu/test_saving.py"],
    "families": ["tests/gpu/test_families.py"],
    "qlora": ["tests/gpu/test_qlora.py"],
    "serving": ["tests/gpu/test_serving.py"],
    "trainers": ["tests/gpu/test_trainers.py"],
    "compile": ["tests/gpu/test_compile.py", "tests/fusion/test_compile.py"],
}
SHAPES = ("8b", "1b")
TRAINING_SIDES = ("oslo", "liger+compile", "oslo+compile", "eager", "liger", "compile")
DECODING_SIDES = ("oslo+batch", "oslo+compile", "compile", "oslo", "eager")


def parts(device: str, folder: Path) -> list[Part]:
    """All but the build. On the CPU they are a rehearsal, with fewer cases and small sizes."""
    pytest = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
    cases = "not cpu_kernels" if device == "cuda" else "not cpu_kernels and (gpu or not slow)"
    found = [Part(name, [*pytest, "-m", cases, *paths], runs_alone=False) for name, paths in TESTS.items()]
    found += _benchmarks(device, folder)
    first = [name for names in ROUNDS.values() for name in names]
    return sorted(found, key=lambda part: first.index(part.name) if part.name in first else len(first))


def _benchmarks(device: str, folder: Path) -> list[Part]:
    found = []

    def add(name: str, command: str, on_gpu: str, on_cpu: str) -> None:
        script, *arguments = command.split()
        figures = folder / f"{name}.figures.json"
        sizes = on_gpu if device == "cuda" else f"--dtype fp32 --warm-up 1 --rounds 1 {on_cpu}"
        options = [*arguments, "--device", device, "--json", str(figures), *sizes.split()]
        found.append(Part(name, [f"benchmarks/{script}", *options], figures))

    for side in TRAINING_SIDES[:2]:
        add(f"packed-8b-{side}", f"llama_shapes.py train 8b {side} --documents 5", "", "--small")
    add("serve-8b", "serve.py", "--model random:8b --clients 32 --rounds 2", "--model random:small --new-tokens 4")
    add("grpo-1b", "grpo_step.py", "--model random:1b", "--model random:small --new-tokens 4 --answers 2")
    add("plan", "plan_accuracy.py --cases 2x1x1", "--length 1024", "--length 16")
    add("published-widths", "published_widths.py", "", "--small --length 16 --new-tokens 4")
    add("each-kernel", "each_kernel.py", "", "--rows 128 --width 64")
    for task, sides in (("train", TRAINING_SIDES), ("decode", DECODING_SIDES)):
        for shape in SHAPES:
            for side in sides:
                add(f"{task}-{shape}-{side}", f"llama_shapes.py {task} {shape} {side}", "", "--small")
    return found


def select(available: list[Part], names: list[str]) -> list[Part]:
    """The parts with these names, in this order. A name may be a round's, or as `train-8b` the start of several."""
    by_name = {part.name: part for part in available}
    chosen: list[str] = []
    for name in names:
        starting_so = [one for one in by_name if one.startswith(f"{name}-")]
        if not (found := ROUNDS.get(name) or ([name] if name in by_name else starting_so)):
            raise ValueError(f"There is no part {name!r}. These are: {' '.join([*ROUNDS, *by_name])}.")
        chosen += found
    return [by_name[name] for name in dict.fromkeys(chosen)]
