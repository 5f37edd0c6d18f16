"""The parts of the check, most valuable first. Each is one command of this Python."""

from pathlib import Path
from typing import NamedTuple

SECONDS = 450  # that a part may take. Stopping it takes 20 more at most
OBJECTS = "build/gpu-check/objects"


class Part(NamedTuple):
    name: str
    arguments: list[str]
    figures: Path | None = None  # the JSON file that a benchmark writes


BUILD = Part("build", ["setup.py", "build_ext", "--inplace", "--build-temp", OBJECTS])

TESTS = {
    "kernels": ["tests/gpu/test_kernels.py", "tests/kernels"],
    "models": ["tests/gpu/test_models.py", "tests/fusion/test_devices.py"],
    "tensor": ["tests/gpu/test_tensor.py"],
    "pipeline": ["tests/gpu/test_pipeline.py"],
    "data": ["tests/gpu/test_data.py"],
    "context-and-experts": ["tests/gpu/test_context_and_experts.py"],
    "saving": ["tests/gpu/test_saving.py"],
    "serving": ["tests/gpu/test_serving.py"],
    "compile": ["tests/gpu/test_compile.py", "tests/fusion/test_compile.py"],
}
SHAPES = ("8b", "1b")
TRAINING_SIDES = ("oslo", "liger+compile", "oslo+compile", "eager", "liger", "compile")
DECODING_SIDES = ("oslo+batch", "oslo+compile", "compile", "oslo", "eager")


def parts(device: str, folder: Path) -> list[Part]:
    """All but the build. On the CPU they are a rehearsal, with fewer cases and small sizes."""
    is_small = device == "cpu"
    pytest = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
    fewer_cases = ["-m", "gpu or not slow"] if is_small else []
    found = [Part(name, [*pytest, *fewer_cases, *paths]) for name, paths in TESTS.items()]

    def benchmark(name: str, script: str, arguments: list[str], small: list[str]) -> Part:
        figures = folder / f"{name}.figures.json"
        command = [f"benchmarks/{script}", "--device", device, "--json", str(figures), *arguments]
        if is_small:
            command += ["--dtype", "fp32", "--warm-up", "1", "--rounds", "1", *small]
        return Part(name, command, figures)

    for task, sides in (("train", TRAINING_SIDES), ("decode", DECODING_SIDES)):
        for shape in SHAPES:
            for side in sides:
                found.append(benchmark(f"{task}-{shape}-{side}", "llama_shapes.py", [task, shape, side], ["--small"]))
    return [*found, benchmark("each-kernel", "each_kernel.py", [], ["--rows", "128", "--width", "64"])]


def select(available: list[Part], names: list[str]) -> list[Part]:
    """The parts with these names, in their usual order. `train` and `train-8b` stand for all that start so."""

    def is_named(part: Part, name: str) -> bool:
        return part.name == name or part.name.startswith(f"{name}-")

    for name in names:
        if not any(is_named(part, name) for part in available):
            raise ValueError(f"There is no part {name!r}. These are: {' '.join(part.name for part in available)}.")
    return [part for part in available if not names or any(is_named(part, name) for name in names)]
