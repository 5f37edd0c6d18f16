"""Applies a function to whole matrices of which the ranks hold slices or copies, each matrix on one rank.

    every holder's slice  ->  the matrix's owner  ->  function  ->  every holder's slice of the result

Who holds what follows from the shard records, so tensor ranks, replicas and FSDP2 are all the same case.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import Tensor

from oslo.distributed.collectives import all_gather_objects, send_and_receive
from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import Shard


@dataclass
class _Matrix:
    name: str
    holders: dict[int, Shard]  # by rank in the world
    owner: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return next(iter(self.holders.values())).shape

    @property
    def cost(self) -> int:
        """Of a product with its own Gram matrix."""
        return min(self.shape) ** 2 * max(self.shape)

    def holders_by_slice(self) -> list[list[int]]:
        """The ranks that hold each distinct slice. The first of each is the one that sends it: the owner, if it can."""
        groups = defaultdict(list)
        for rank in sorted(self.holders, key=lambda rank: abs(rank - self.owner)):
            if all(self.holders[rank].local_shape):
                groups[repr(self.holders[rank].ranges_by_dim())].append(rank)
        return list(groups.values())


class WholeMatrices:
    """Make it, and call `map`, on every rank.

    Args:
        shards: the records of this rank's matrices.
        mesh: None for a model that is not parallel.
    """

    def __init__(self, shards: Sequence[Shard], mesh: Mesh | None) -> None:
        self._mesh = mesh
        self._rank = 0 if mesh is None else mesh.world.rank
        matrices: dict[str, _Matrix] = {}
        for rank, held in enumerate([shards] if mesh is None else all_gather_objects(shards, mesh.world)):
            for shard in held:
                matrices.setdefault(shard.name, _Matrix(shard.name, {})).holders[rank] = shard

        # The dearest first, each to the holder that has least to do. So those of a round take about equally long.
        loads: dict[int, int] = defaultdict(int)
        owned = defaultdict(list)
        for matrix in sorted(matrices.values(), key=lambda matrix: (-matrix.cost, matrix.name)):
            matrix.owner = min(matrix.holders, key=loads.__getitem__)
            loads[matrix.owner] += matrix.cost
            owned[matrix.owner].append(matrix)
        # In a round, each rank owns at most one matrix.
        self._rounds = [
            [(matrix, matrix.holders_by_slice()) for matrix in in_round if matrix and self._rank in matrix.holders]
            for in_round in zip_longest(*owned.values())
        ]

    def map(
        self, slice_of: Callable[[str], Tensor], function: Callable[[Tensor], Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields each matrix's name, with this rank's slice of `function(whole)`. Run it to its end.

        Args:
            slice_of: gives this rank's slice of a matrix, on the mesh's device. It is called once for each.
            function: keeps the shape and the dtype.
        """
        for matrices in self._rounds:
            slices = {matrix.name: slice_of(matrix.name).contiguous() for matrix, _ in matrices}
            whole = self._gather(matrices, slices)
            sends, receives = [], []
            for matrix, groups in matrices:
                if matrix.owner != self._rank:
                    slices[matrix.name] = torch.empty_like(slices[matrix.name])
                    receives.append((slices[matrix.name], matrix.owner))
                    continue
                assert whole is not None
                result = function(whole)
                for ranks in groups:
                    shard = matrix.holders[ranks[0]]
                    part = shard.take(result, result.new_empty(shard.local_shape))
                    sends += [(part, rank) for rank in ranks if rank != self._rank]
                    if self._rank in ranks:
                        slices[matrix.name] = part
            self._transfer(sends, receives)
            yield from slices.items()

    def _gather(self, matrices: list[tuple[_Matrix, list[list[int]]]], slices: dict[str, Tensor]) -> Tensor | None:
        """Returns the matrix that this rank owns in the round, if any."""
        sends = []
        parts: dict[int, Tensor] = {}  # of the owned matrix, by the rank that they come from
        owned = None
        for matrix, groups in matrices:
            own = slices[matrix.name]
            senders = [ranks[0] for ranks in groups]
            if matrix.owner == self._rank:
                owned = matrix
                for rank in senders:
                    parts[rank] = own if rank == self._rank else own.new_empty(matrix.holders[rank].local_shape)
            elif self._rank in senders:
                sends.append((own, matrix.owner))
        self._transfer(sends, [(part, rank) for rank, part in parts.items() if rank != self._rank])
        if owned is None:
            return None
        whole = slices[owned.name].new_empty(owned.shape)
        for rank, part in parts.items():
            owned.holders[rank].put(part, whole)
        return whole

    def _transfer(self, sends: list[tuple[Tensor, int]], receives: list[tuple[Tensor, int]]) -> None:
        if self._mesh is None:
            return
        group = self._mesh.world.group
        operations = [dist.P2POp(dist.irecv, tensor, rank, group) for tensor, rank in receives if tensor.numel()]
        operations += [dist.P2POp(dist.isend, tensor, rank, group) for tensor, rank in sends]
        send_and_receive(operations)
