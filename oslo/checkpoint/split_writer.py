"""Writes a split checkpoint. All the ranks that hold a part of it write at once, each to a file of its own."""

import math
from collections.abc import Iterator

from torch import Tensor

from oslo.checkpoint.folder import Save
from oslo.checkpoint.origin import Held, Read
from oslo.checkpoint.pace import Pace, drained
from oslo.checkpoint.reader import Reader
from oslo.checkpoint.saved_form import SavedForm
from oslo.checkpoint.split import Manifest, TensorEntry, holders_by_name
from oslo.checkpoint.tensor_file import outline_of, write_tensors
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import Shard


def write_split(held: Held, mesh: Mesh, read: Read, save: Save, form: SavedForm | None) -> str:
    """Call it on every rank. Returns the manifest's name.

    Args:
        held: this rank's primary shards, with the records of what `read` gives for them.
        form: if they are a model's.
    """
    outline = outline_of({name: (shard.local_shape, tensor.dtype) for name, (tensor, shard) in held.items()})
    own = {name: like for name, like in outline.items() if _is_written_here(held[name][1], mesh)}
    carried = form.carried if form is not None and mesh.world.rank == 0 else Reader([])
    file = save.names.part(save.id, mesh.expert_gradient.rank * mesh.holders.size + mesh.holders.rank)
    carried_file = save.names.part(save.id, mesh.world.size)

    def values_to_write() -> Iterator[Tensor]:
        """Reads the other tensors too, since the ranks that write those may be collecting them from this one."""
        pace = Pace(mesh.world)
        for name, like in outline.items():
            tensor, shard = held[name]
            # Ranks that collect a tensor together must stop at the same places, though their parts differ.
            pace.advance(like.nbytes if shard.data.ranges else math.prod(shard.shape) * like.itemsize)
            value = read(tensor)
            if name in own:
                yield value
        for name, like in carried.outlines().items():
            pace.advance(like.nbytes)
            yield carried.whole(name)
        pace.finish()

    sizes = {}
    with drained(values_to_write(), mesh.world) as values:
        for name, tensors in ((file, own), (carried_file, carried.outlines())):
            if tensors:
                _check_shared(save)
                write_tensors(save.path / name, tensors, values, {"name": name})
                sizes[name] = (save.path / name).stat().st_size

    listing = [(held[name][1], like.dtype) for name, like in own.items()]
    files, listings, all_sizes = zip(*all_gather_objects((file, listing, sizes), mesh.world), strict=True)
    with failing_together(mesh.world):
        if mesh.world.rank == 0:
            holders = holders_by_name(dict(sorted(zip(files, listings, strict=True))))
            manifest = Manifest(
                files=dict(sorted(item for part in all_sizes for item in part.items())),
                tensors={name: TensorEntry.of(one.shards, one.dtype) for name, one in holders.items()},
                carried=carried_file if carried_file in sizes else None,
            )
            if form is not None:
                form.note_in(manifest)
            manifest.write(save.path / save.names.manifest)
    return save.names.manifest


def _is_written_here(shard: Shard, mesh: Mesh) -> bool:
    """FSDP2's rows are written by the first replica that has them, and all else by the first replica."""
    if shard.data.ranges is None:
        return mesh.expert_gradient.rank == 0 and mesh.is_first_holder(shard)
    return not shard.data.is_copy


def _check_shared(save: Save) -> None:
    if not save.path.is_dir():
        raise FileNotFoundError(
            f"{save.folder} is not the folder in which rank 0 is saving. A split checkpoint needs one folder that all "
            "ranks share. Without a shared disk, pass save_with_merging=True."
        )
