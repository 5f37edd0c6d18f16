"""The fused block: its own `forward` runs, and its branches may defer their last steps to its residual adds."""

from typing import Any

from torch import nn

from oslo.call_context import current
from oslo.compat.torch_private import child, is_intercepted, is_output_watched
from oslo.fusion.base import Fused
from oslo.fusion.decoding import BlockDecoder
from oslo.fusion.norm import FusedNorm
from oslo.fusion.residual import FusedBranch


class FusedBlock(Fused):
    """Mixin for a block that its family describes as norms, attention and an MLP, and nothing else."""

    name_prefix = ""  # FSDP and accelerate find blocks by their class's name
    branches: tuple[tuple[str, str | None], ...]  # the path of each, and of the norm after its residual add
    decoder: BlockDecoder

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        decoded = self.decoder.try_decode(self, args, kwargs)
        if decoded is not None:
            return decoded

        outer_branches = current.deferring_branches  # a hook in one block may call another model
        current.deferring_branches = self._deferring_branches()
        try:
            return super().forward(*args, **kwargs)
        finally:
            current.deferring_branches = outer_branches
            current.precomputed_norm = None

    def _deferring_branches(self) -> tuple[tuple[nn.Module, nn.Module | None], ...]:
        """Each fused branch whose output only this block will see, with the next norm if a kernel may compute that."""
        found = []
        for branch_path, norm_path in self.branches:
            branch = self._unwatched(branch_path)
            if isinstance(branch, FusedBranch):
                norm = child(self, norm_path) if norm_path else None
                may_precompute = isinstance(norm, FusedNorm) and not is_intercepted(norm)
                found.append((branch, norm if may_precompute else None))
        return tuple(found)

    def _unwatched(self, path: str) -> nn.Module | None:
        """The module at that path, or None if a hook or a wrapper on the way would see its output."""
        module: nn.Module = self
        for name in path.split("."):
            module = child(module, name)
            if is_output_watched(module):
                return None
        return module
