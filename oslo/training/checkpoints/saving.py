"""What a run saves: its checkpoints, and for other tools a Hugging Face folder or a peft adapter, with its tokenizer.

A checkpoint is a split checkpoint of the weights, and a state file that is replaced together with them. The state file
names a subfolder with the optimizer's state, which is written first. See docs/training.md.
"""

import copy
import secrets
import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from torch.optim.lr_scheduler import LRScheduler
from transformers import PreTrainedTokenizerBase

from oslo.checkpoint import checksums, optimizer_state, preprocessors
from oslo.checkpoint.dtypes import DTYPES
from oslo.checkpoint.folder import sync_tree
from oslo.checkpoint.generation import stop_at_end_token
from oslo.checkpoint.origin import Held, origin_of
from oslo.checkpoint.save import ModelSave, check_that_all_ranks_save
from oslo.checkpoint.split import Manifest, SplitReader
from oslo.compat.wrapped import model_in
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.mesh import Mesh, host_mesh
from oslo.distributed.shard import Shard, local_shards
from oslo.optim import finite, resume
from oslo.parallel.data.engine import mesh_of
from oslo.training.checkpoints import state_file
from oslo.training.checkpoints.hyperparameters import Hyperparameters, RankState
from oslo.training.checkpoints.output_folder import OutputFolder
from oslo.training.checkpoints.run_record import RunRecord
from oslo.training.checkpoints.state_file import RANKS_FILE, STATE_FILE, Stored
from oslo.training.config import TrainConfig
from oslo.training.state import TrainedModel, TrainerState
from oslo.training.updaters import Updater
from oslo.training.vision import with_processor_args

if TYPE_CHECKING:
    from oslo.adapters.model import AdaptedModel


def with_resumed_date(config: TrainConfig, resume_from: str | bool | None) -> TrainConfig:
    """With the date that the resumed run's chat template wrote, so that the data need be tokenised only once."""
    if config.template_date or not resume_from:
        return config
    try:
        folder = state_file.find(Path(config.output_dir if resume_from is True else resume_from))
        date = state_file.read(folder).template_date
    except OSError:  # there is no checkpoint yet, or the trainer will say what is wrong with it
        return config
    return config.model_copy(update={"template_date": date}) if date else config


class Checkpointer:
    """Saves and loads the weights, the optimizer and the scheduler of one run. Call it on every rank."""

    def __init__(
        self, updater: Updater, scheduler: LRScheduler | None, record: RunRecord, output: OutputFolder
    ) -> None:
        self._updater = updater
        self._engine = updater.engine
        self._base = updater.engine.model
        self._record = record
        self._output = output
        self._mesh = updater.mesh
        self._has_adapter = updater.model is not self._base
        self._hyperparameters = Hyperparameters(updater, scheduler)

    def save(
        self,
        folder: Path,
        state: TrainerState,
        tokenizer: PreTrainedTokenizerBase | None,
        replaces: Sequence[Path] = (),
    ) -> None:
        """Prepares a checkpoint, and writes it at once."""
        write = self.prepare(folder, state, replaces)
        write()
        save_tokenizer(tokenizer, folder, self._mesh)

    def prepare(
        self, folder: Path, state: TrainerState, replaces: Sequence[Path] = (), host: Mesh | None = None
    ) -> Callable[[], None]:
        """Takes all that the checkpoint needs from the run, and returns the function that writes it.

        It raises, with the disk untouched, unless all ranks are saving and their weights are finite.

        Args:
            replaces: the checkpoints that the caller removes afterwards. If it is killed first, a resume does.
            host: groups on which another thread is to write, from copies on the CPU, while the run goes on.
        """
        check_that_all_ranks_save(self._mesh)
        finite.check_weights(self._base, state.step)
        self._output.before_writing(folder)

        mesh = host or self._mesh
        read = self._engine.gathered_value
        inner = folder / all_gather_objects(f"optimizer-{secrets.token_hex(4)}", self._mesh.world)[0]
        per_rank = copy.deepcopy(all_gather_objects(self._hyperparameters.state(state.step), self._mesh.model))
        stored = Stored(inner.name, self._record.run, self._record.layout, copy.deepcopy(state), self._record.to_save())
        stored.replaces = [path.name for path in replaces]

        if host is None:
            write_optimizer = partial(self._engine.save_optimizer, self._updater.optimizer, inner)
        else:
            collected = optimizer_state.collect(self._updater.optimizer, local_shards(self._base))
            collected.shaped = self._copies(collected.shaped, host)
            write_optimizer = partial(optimizer_state.write, collected, host, read, inner)

        write_weights: Callable[[Callable[[Path], None]], None]
        if self._has_adapter:
            trained = self._copies(resume.trained_weights(self._base), host)
            write_weights = partial(resume.save_trained, trained, mesh, read, folder)
        else:
            model_save = ModelSave(self._base, self._mesh, False, {})
            model_save.held = self._copies(model_save.held, host)
            write_weights = partial(model_save.write, mesh, read, folder)
        adapter = self._adapter_files()

        def write_state(path: Path) -> None:
            sync_tree(inner)
            state_file.write(path, stored)
            if adapter is not None:
                with adapter:
                    shutil.copytree(adapter.name, path, ignore=shutil.ignore_patterns("README.md"), dirs_exist_ok=True)

        def needed_files() -> list[Path]:
            weights = [stored.manifest, *Manifest.read(folder / stored.manifest).file_sizes]
            return [*(folder / name for name in weights), *inner.rglob("*")]

        def write() -> None:
            with failing_together(mesh.world):
                if mesh.world.rank == 0:
                    inner.mkdir(parents=True)
                    torch.save(per_rank, inner / RANKS_FILE)
            with checksums.recording() as written:
                write_optimizer()
                write_weights(write_state)
            stored.checksums = checksums.take_checksums(folder, needed_files, written, mesh)
            with failing_together(mesh.world):
                if mesh.world.rank == 0:
                    state_file.write(folder, stored)
                    for old in {*folder.glob("optimizer-" + "[0-9a-f]" * 8)} - {inner}:
                        shutil.rmtree(old, ignore_errors=True)

        return write

    def _copies(self, held: Held, host: Mesh | None) -> Held:
        if host is None:
            return held
        primary = {name: (tensor, shard) for name, (tensor, shard) in held.items() if shard.is_primary}
        return {name: (self._engine.snapshot(tensor, host), shard) for name, (tensor, shard) in primary.items()}

    def _adapter_files(self) -> tempfile.TemporaryDirectory[str] | None:
        """On rank 0, a folder with the adapter as peft saves it. peft is not safe to call from another thread."""
        if not self._has_adapter:
            return None
        adapted = cast("AdaptedModel", self._updater.model)
        values = adapted.gather_adapter()
        files = tempfile.TemporaryDirectory() if self._mesh.world.rank == 0 else None
        with failing_together(self._mesh.world):
            if files is not None:
                adapted.write_adapter(values, Path(files.name))
        return files

    def refuse_forgotten_resume(self, latest: Path, total_steps: int) -> None:
        """To start an interrupted run again from step 0 is seldom meant."""
        with failing_together(self._mesh.world):
            if self._mesh.world.rank == 0 and self._is_unfinished(latest, total_steps):
                raise ValueError(
                    f"{latest.parent} has checkpoints, which this run would overwrite: they are of the same run, and "
                    "it has not finished. Continue it with --resume or train(resume_from=True), or choose another "
                    "output_dir."
                )

    def _is_unfinished(self, folder: Path, total_steps: int) -> bool:
        """Whether the checkpoint is one from which this run would have steps left to take."""
        try:
            stored = state_file.read(folder)
        except OSError:
            return False
        is_finished = state_file.is_finished(folder) or stored.state.step >= total_steps
        return not is_finished and self._record.may_be_of(folder, stored)

    def load(self, folder: Path, stored: Stored) -> list[str]:
        """Changes nothing until every rank has found the checkpoint fit. Returns notes for the user."""
        mesh = self._mesh
        optimizer = self._updater.optimizer
        with failing_together(mesh.world):
            per_rank, install_optimizer = resume.read(self._engine, optimizer, folder / stored.folder / RANKS_FILE)
            if stored.layout["blocks"] == self._record.layout["blocks"]:
                per_rank = [per_rank[mesh.pipeline.rank * stored.layout["tp_size"]]]
            saved: RankState = per_rank[resume.matching(per_rank, self._engine, optimizer, folder)]
            if saved.get("step", stored.state.step) != stored.state.step:
                raise OSError(f"{folder / STATE_FILE} is damaged: the optimizer's state is of step {saved['step']}.")
            self._hyperparameters.check(folder, saved)
            reader = SplitReader(folder / stored.manifest)
            resume.check_shapes(reader, self._needed_weights(), folder)

        with failing_together(mesh.world):
            # An engine that holds the optimizer has saved the trained weights with it, more precisely.
            self._engine.read_weights(reader, only_frozen=self._engine.holds_optimizer)
        install_optimizer()
        self._updater.after_loading()
        return self._hyperparameters.restore(saved)

    def _needed_weights(self) -> list[Shard]:
        """Beside an adapter, a checkpoint leaves out the frozen ones, and the stand-in of a stage that has no other."""
        return [
            shard
            for parameter, shard in local_shards(self._base).items()
            if (parameter.requires_grad or not self._has_adapter) and shard.name != "idle.weight"
        ]


class BackgroundWriter:
    """Writes one checkpoint at a time on another thread, for `async_save`. Every rank makes the same calls on it."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._writing: Future[None] | None = None
        self._afterwards: Callable[[], None] | None = None

    @cached_property
    def host(self) -> Mesh:
        """The groups on which the threads communicate. The model's own are busy with the next steps."""
        return host_mesh(self._mesh)

    @property
    def is_done(self) -> bool:
        """Whether this rank's thread has ended, so that `finish` would not wait."""
        return self._writing is not None and self._writing.done()

    def start(self, write: Callable[[], None], afterwards: Callable[[], None]) -> None:
        """`afterwards` runs on the caller's thread, in the `finish` that finds the checkpoint written."""
        thread = ThreadPoolExecutor(1, "oslo-checkpoint")
        self._writing = thread.submit(write)
        self._afterwards = afterwards
        thread.shutdown(wait=False)

    def finish(self) -> None:
        """Waits for the checkpoint, if one is being written, and raises what writing it raised."""
        writing, afterwards = self._writing, self._afterwards
        if writing is None or afterwards is None:
            return
        self._writing = self._afterwards = None
        writing.result()
        afterwards()

    def wait_quietly(self) -> None:
        """For a run that is ending with an error of its own, which must not cost it the checkpoint."""
        if self._writing is not None:
            self._writing.exception()
        self._writing = self._afterwards = None


def save_result(
    model: TrainedModel, tokenizer: PreTrainedTokenizerBase | None, config: TrainConfig, folder: Path
) -> None:
    """Saves the model or its adapter, in `config.save_dtype`. Call it on every rank.

    Under "auto", what has trained keeps its precision, and the rest has the source's bytes.
    """
    base = model_in(model)
    mesh = mesh_of(model)
    origin = origin_of(base)
    files = None
    with failing_together(mesh.world):
        if tokenizer is not None and base.can_generate():
            stop_at_end_token(base.config, base.generation_config, getattr(tokenizer, "eos_token_id", None))
        if tokenizer is not None and mesh.world.rank == 0:
            files = preprocessors.with_tokenizer(origin.files, preprocessors.files_of(tokenizer))
            files = with_processor_args(files, config, tokenizer)

    def save(dtype: torch.dtype | str) -> None:
        model.save_pretrained_with_parallel(folder, save_with_merging=True, dtype=dtype, preprocessor_files=files)

    try:
        save(DTYPES.get(config.save_dtype, "auto"))
    except FloatingPointError as error:  # raised on every rank, before anything in the folder has changed
        if mesh.world.rank == 0:
            reason = str(error).partition(". ")[0]
            warnings.warn(f"The result keeps the dtype that it was trained in, because {reason}.", stacklevel=3)
        save("auto")


def save_tokenizer(tokenizer: PreTrainedTokenizerBase | None, folder: Path, mesh: Mesh) -> None:
    """Replaces any tokenizer that the folder has, such as the source's. Call it on every rank."""
    with failing_together(mesh.world):
        if tokenizer is not None and mesh.world.rank == 0:
            files = preprocessors.with_tokenizer(preprocessors.read_files(folder), preprocessors.files_of(tokenizer))
            preprocessors.write_files(files, folder)
            preprocessors.remove_earlier_tokenizer(folder, files)
