"""Checks, before any worker starts, that an adapter can run beside others on one base."""

import json
from pathlib import Path

from oslo.checkpoint.reader import Reader
from oslo.checkpoint.source import locate

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base's weights too
# Options with which a layer computes more than its own output plus `scaling * B(A(x))`.
_VARIANTS = ("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config")
_BEYOND_LAYERS = ("layer_replication", "target_parameters", "trainable_token_indices", "modules_to_save")


def check_adapter(name: str, folder: str) -> None:
    config_file = locate(folder, "adapter_config.json", {})
    weights_file = next(filter(None, (locate(folder, file, {}) for file in _WEIGHT_FILES)), None)
    if config_file is None or weights_file is None:
        raise ValueError(f"adapters.{name} is {folder}, which has no adapter_config.json with its weights.")
    config = json.loads(Path(config_file).read_bytes())

    obstacles = [] if config.get("peft_type") == "LORA" else [f"the type {config.get('peft_type')}"]
    obstacles += [option for option in (*_VARIANTS, *_BEYOND_LAYERS) if config.get(option)]
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        obstacles.append(f"init_lora_weights={config['init_lora_weights']!r}")
    for key, shape in Reader([weights_file]).shapes.items():
        is_lora_of_linear = (".lora_A." in key or ".lora_B." in key) and len(shape) <= 2
        if not is_lora_of_linear:
            obstacles.append(f"the weight {key}")
    if obstacles:
        raise ValueError(
            f"Only plain LoRA on linear layers can share a base, and adapters.{name} has {obstacles[0]}. "
            f"Serve it alone: oslo serve {folder}"
        )
