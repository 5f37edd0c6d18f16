"""Fresh weights that do not depend on the layout."""

import copy

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from oslo.compat.transformers_private import run_initializer
from oslo.distributed.random import derive_seed, seeded

CPU = torch.device("cpu")


class Initializer:
    """Runs the model's own initialisation for one whole tensor at a time, seeded by its name.

    It keeps an unsharded copy of the model on the meta device, where initialising the other tensors costs nothing.
    """

    def __init__(self, meta_model: PreTrainedModel, seed: int) -> None:
        self._model = copy.deepcopy(meta_model)
        self._seed = seed

    def tensor(self, name: str, device: torch.device = CPU) -> Tensor:
        """The whole parameter or buffer of that name. A GPU draws other numbers than the CPU, and far sooner."""
        path, _, attribute = name.rpartition(".")
        owner = self._model.get_submodule(path)
        placeholder = getattr(owner, attribute)
        value = torch.full_like(placeholder, torch.nan if placeholder.is_floating_point() else 0, device=device)
        setattr(owner, attribute, nn.Parameter(value, False) if isinstance(placeholder, nn.Parameter) else value)
        with seeded(derive_seed(self._seed, name), device), torch.no_grad():
            # Innermost first, as transformers goes: a parent may overrule its children.
            for model, module in reversed(self._ancestry(path)):
                run_initializer(model, module)
        setattr(owner, attribute, placeholder)
        if value.isnan().any():
            raise ValueError(f"{type(self._model).__name__}._init_weights does not initialise {name}.")
        return value

    def _ancestry(self, path: str) -> list[tuple[PreTrainedModel, nn.Module]]:
        """The modules from the model down to `path`, each with the model that initialises it."""
        chain: list[tuple[PreTrainedModel, nn.Module]] = [(self._model, self._model)]
        for name in filter(None, path.split(".")):
            model, parent = chain[-1]
            module = parent.get_submodule(name)
            chain.append((module if isinstance(module, PreTrainedModel) else model, module))
        return chain
