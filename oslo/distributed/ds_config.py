"""Reads a user's DeepSpeed config, and completes it from the trainer's."""

from typing import Any

from pydantic import TypeAdapter, ValidationError

# DeepSpeed and the trainer use these unchecked, so that "false" would count as true.
_TYPES: dict[str, TypeAdapter[Any]] = {
    "enabled": TypeAdapter(bool),
    "gradient_clipping": TypeAdapter(float),
    "gradient_accumulation_steps": TypeAdapter(int),
    "train_micro_batch_size_per_gpu": TypeAdapter(int),
    "train_batch_size": TypeAdapter(int),
}


def without_auto(values: dict[str, Any]) -> dict[str, Any]:
    """A copy. Configs written for `transformers.Trainer` say "auto" where the trainer decides."""
    return {key: _as_meant(key, value) for key, value in values.items() if value != "auto"}


def _as_meant(key: str, value: Any) -> Any:
    """Reads a switch or a number that was written in quotes."""
    if isinstance(value, dict):
        return without_auto(value)
    if not isinstance(value, str):
        return value
    if key not in _TYPES:
        return {"true": True, "false": False}.get(value.lower(), value)
    try:
        return _TYPES[key].validate_python(value)
    except ValidationError as error:
        raise ValueError(f"In ds_config, {key} is {value!r}. {error.errors()[0]['msg']}.") from None


def section(values: dict[str, Any] | None, *path: str) -> dict[str, Any]:
    found = values or {}
    for key in path:
        if not isinstance(found := found.get(key) or {}, dict):
            raise ValueError(f"In ds_config, {key} must hold names with their values, not {found!r}.")
    return without_auto(found)


def engine_settings(values: dict[str, Any] | None) -> dict[str, Any]:
    """Empty if there is no call for DeepSpeed."""
    return {key: value for key, value in section(values).items() if key != "monitor_config"}


def zero_stage(values: dict[str, Any] | None) -> int:
    if (stage := section(values, "zero_optimization").get("stage", 0)) not in range(4):
        raise ValueError(f"In ds_config, the ZeRO stage must be 0, 1, 2 or 3, not {stage!r}.")
    return stage


def precision(values: dict[str, Any] | None) -> str | None:
    """None if the config leaves it open."""
    enabled = {name: section(values, name).get("enabled") for name in ("bf16", "fp16")}
    return next((name for name in enabled if enabled[name]), "fp32" if enabled["bf16"] is False else None)


def completed(values: dict[str, Any] | None, rows: int, accumulated: int, chosen_precision: str) -> dict[str, Any]:
    settings = engine_settings(values)
    for name in ("bf16", "fp16"):
        settings[name] = section(settings, name) | {"enabled": chosen_precision == name}
    # Without these two, ZeRO would apply a gradient that is not finite.
    settings["bf16"]["check_grad_overflow"] = True
    if "compute_grad_norm" in section(settings, "zero_optimization"):
        settings["zero_optimization"]["compute_grad_norm"] = True
    sizes = {"train_micro_batch_size_per_gpu": rows, "gradient_accumulation_steps": accumulated}
    return {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False} | settings | sizes
