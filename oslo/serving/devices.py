"""Shares the machine out among the replicas."""

import os
from collections import Counter

import torch

from oslo.serving.config import DeployConfig


def environments(config: DeployConfig, ranks: int) -> list[dict[str, str]]:
    """The variables for each replica's workers."""
    workers = ranks * config.replicas
    gpus = torch.cuda.device_count()
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // workers)))}
    if "cpu" in (config.devices or ()) or not (config.devices or gpus):
        return [threads | {"CUDA_VISIBLE_DEVICES": ""}] * config.replicas

    chosen = list(map(int, config.devices)) if config.devices else list(range(workers))
    if len(chosen) != workers or max(chosen) >= gpus:
        raise ValueError(
            f"{config.replicas} x {ranks} workers need a GPU each, and would take {chosen} of the {gpus} here. "
            "Change the sizes or devices; devices=cpu runs without GPUs."
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[index].strip() if visible else str(index) for index in chosen]
    shares = [names[start : start + ranks] for start in range(0, workers, ranks)]
    if any(len({*share}) < ranks for share in shares):
        raise ValueError("The workers of one replica need different GPUs. Only replicas can share one.")
    return [threads | {"CUDA_VISIBLE_DEVICES": ",".join(share)} for share in shares]


def workers_per_device(variables: list[dict[str, str]], ranks: int) -> int:
    """The most workers that share one device's memory. Takes the result of `environments`."""
    gpus = Counter(name for one in variables for name in one["CUDA_VISIBLE_DEVICES"].split(",") if name)
    return max(gpus.values(), default=len(variables) * ranks)
