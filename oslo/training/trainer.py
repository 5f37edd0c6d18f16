"""The training loop."""

import datetime
import os
import signal
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from oslo.data.blender import Items
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.modeling.summary import summary
from oslo.optim import finite
from oslo.parallel.data.engine import mesh_of
from oslo.training import building
from oslo.training.callbacks import Callback
from oslo.training.checkpoints import saving, state_file
from oslo.training.checkpoints.output_folder import OutputFolder, Retention
from oslo.training.checkpoints.run_record import RunRecord
from oslo.training.checkpoints.saving import save_result, save_tokenizer
from oslo.training.config import TrainConfig
from oslo.training.data.feeding import Feed, make_feed
from oslo.training.data.loader import Collate
from oslo.training.data.parts import on_date, template_dates
from oslo.training.loss import Targets
from oslo.training.reporting import logs
from oslo.training.reporting.evaluators import COUNTS, Evaluator, EvaluatorForPerplexity
from oslo.training.reporting.flops import FlopCounter
from oslo.training.reporting.monitors import EVERY_MONITOR, BaseMonitor
from oslo.training.reporting.profiling import profiling
from oslo.training.reporting.provider import BaseProvider
from oslo.training.state import StepReport, TrainedModel, TrainerState
from oslo.training.stepper import Stepper, exchange
from oslo.training.updaters import GivenOptimizer, GivenScheduler, make_scheduler, make_updater
from oslo.workers import signals

if TYPE_CHECKING:
    from peft import PeftModel

Folder = str | os.PathLike[str]

_LOG_PERIOD = 10  # steps, on a GPU


class Trainer:
    """oslo's own trainer, which `oslo train` runs. Make it, and call its methods, on every rank.

    Args:
        model: from `config.build_model()`, or any model from oslo. One that is not parallel yet is sharded as the
            config says.
        config: the run's settings. The trainer keeps a copy.
        train_dataset: has a length, and items of token ids and labels. Without `eval_dataset` or `evaluators`,
            `config.trainset_rate` percent of it is held out.
        eval_dataset: records whose loss and perplexity each evaluation reports.
        tokenizer: is saved with the model. By default, the dataset's.
        loss_fn: `loss_fn(logits, labels)` gets whole logits and unshifted labels, and returns a mean over the targets.
        optimizer: a torch optimizer, a function that makes one from the trained parameters, or a `Lomo`.
        lr_scheduler: a torch scheduler, or a function that makes one from the optimizer.
        monitors: by default, one of each.
        evaluators: run at each evaluation, after that of `eval_dataset`.
        callbacks: are called in this order.
        data_provider: lets someone prompt the model between steps.
        collate_fn: makes a batch from a list of items, in place of padding them.
    """

    def __init__(
        self,
        model: "PreTrainedModel | PeftModel",
        config: TrainConfig,
        train_dataset: Items | None = None,
        *,
        eval_dataset: Items | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        loss_fn: Callable[[Tensor, Tensor], Tensor] | None = None,
        optimizer: GivenOptimizer = None,
        lr_scheduler: GivenScheduler = None,
        monitors: Sequence[BaseMonitor] | None = None,
        evaluators: Sequence[Evaluator] | None = None,
        callbacks: Sequence[Callback] = (),
        data_provider: BaseProvider | None = None,
        collate_fn: Collate | None = None,
    ) -> None:
        config = config.model_copy(deep=True)
        config.ds_config = config.ds_config  # checks it again, as it may have been edited in place
        logs.destinations(config)
        self.model = model = cast(TrainedModel, model)  # which `parallel_base` makes of any other
        self.config = config
        self._base = building.parallel_base(model, config)
        self.callbacks = list(callbacks)
        self.data_provider = data_provider
        self.monitors = [monitor(config) for monitor in EVERY_MONITOR] if monitors is None else list(monitors)
        self.state = TrainerState()
        self._mesh = mesh_of(model)
        self._is_stopping = False
        self._logs: logs.Logs | None = None
        self._log_period = 1
        self._datasets = train_dataset, eval_dataset
        self._make_feed = partial(make_feed, model, config, collate_fn=collate_fn, tokenizer=tokenizer, loss_fn=loss_fn)
        self._collate_fn = collate_fn
        self._given_evaluators = None if evaluators is None else list(evaluators)
        # The ranks may have read their records on either side of midnight.
        dates = all_gather_objects(template_dates(*self._datasets), self._mesh.world)
        feed = self._take_data(config.template_date or min(set().union(*dates), default=None))
        for note in feed.notes:
            self._say(note)
        self._retention = Retention(config, self.state, self.evaluators)
        if config.gradient_checkpointing:
            self._base.activation_checkpointing_enable({"use_reentrant": False})

        # Before an engine casts or partitions the weights.
        self._record = RunRecord(config, model, self._base)
        self._output = OutputFolder(config, self._mesh.world)

        self._flops = FlopCounter(self._base)
        self._targets = Targets(model, self._base, loss_fn)
        self._updater = make_updater(model, config, self._targets.loss_fn, optimizer)
        self.optimizer = self._updater.optimizer
        rows = config.train_micro_batch_size * config.gradient_accumulation_steps
        self.global_batch_size = rows * self._mesh.data.size
        self._make_scheduler = partial(make_scheduler, self.optimizer, config, lr_scheduler, optimizer is not None)
        self._plan_steps(feed)
        self._follow_schedule()
        self._writer = saving.BackgroundWriter(self._mesh)

    def _take_data(self, date: datetime.date | None) -> Feed:
        """`date` is the one that the chat template is to write."""
        train, held_out = (on_date(dataset, date) for dataset in self._datasets)
        feed = self._make_feed(train, held_out, may_hold_out=self._given_evaluators is None)
        self._template_date = min(template_dates(train, held_out), default=None)
        self.tokenizer = feed.tokenizer
        self.train_dataset = feed.loader.dataset
        self.evaluators = list(self._given_evaluators or ())
        for evaluator in self.evaluators:
            if hasattr(evaluator, "dataset"):
                evaluator.dataset = on_date(evaluator.dataset, date)
        if feed.held_out is not None and len(feed.held_out):
            own = EvaluatorForPerplexity(self.model, self.config, feed.held_out, collate_fn=self._collate_fn)
            self.evaluators.insert(0, own)
        return feed

    def _plan_steps(self, feed: Feed) -> None:
        self._record.add_data(self.train_dataset, self.evaluators, self._template_date)
        self._stepper = Stepper(self._updater, feed.loader, self._targets, self._flops)
        self.total_steps = self.config.max_steps or self.config.train_epochs * self._stepper.per_epoch

    def _follow_schedule(self) -> None:
        self.lr_scheduler = self._make_scheduler(self.total_steps)
        self._record.add_updater(self._updater, self.lr_scheduler, self.global_batch_size)
        self._checkpointer = saving.Checkpointer(self._updater, self.lr_scheduler, self._record, self._output)

    def _return_to(self, date: datetime.date | None) -> None:
        """Makes the data again as it was on a resumed run's first day, whose date may pack into other rows."""
        if self.config.template_date or date is None or self._template_date in (None, date):
            return
        steps = self.total_steps
        self._plan_steps(self._take_data(date))
        if self.total_steps != steps:
            self._follow_schedule()

    def train(self, resume_from: Folder | bool | None = None) -> TrainerState:
        """On SIGTERM or Ctrl-C, saves a checkpoint after the current step and exits with status 143 or 130.

        Checkpoints that another run has left in `output_dir` are set aside. See docs/training.md.

        Args:
            resume_from: a checkpoint, or a folder of them. True is the latest in `output_dir`, if there is one.

        Returns:
            The run's state: its step, its best score and what the monitors have recorded.
        """
        self._begin(resume_from)
        with ExitStack() as stack:
            received = stack.enter_context(signals.on_stop_request())
            stack.callback(self._writer.wait_quietly)
            with failing_together(self._mesh.world):
                if self.data_provider:
                    stack.callback(self.data_provider.close)
                    self.data_provider.open(self.model)
                if self._mesh.world.rank == 0:
                    print(summary(self._updater.engine), flush=True)
                    continues = self._output.holds_this_run
                    self._logs = logs.Logs(self.config, self.monitors, self.state, self.total_steps, continues)
                    stack.callback(self._logs.close)
            self._output.holds_this_run = True
            self.model.train()
            self._tell("on_train_begin")
            self._log_period = self._choose_log_period()
            if self.config.eval_on_start and not self.state.step:
                self._evaluate()
            steps_left = self.total_steps - self.state.step
            traces = Path(self.config.output_dir, "profile")
            with profiling(self.config.profile_steps, steps_left, traces, self._mesh) as after_step:
                while self.state.step < self.total_steps and self._goes_on(received):
                    self._step()
                    after_step()
            self._end()
        return self.state

    def _begin(self, resume_from: Folder | bool | None) -> None:
        output_dir = Path(self.config.output_dir)
        self._is_stopping = False
        if not len(self.train_dataset):
            raise ValueError("There is nothing to train on: train_dataset has no record with a target.")
        with failing_together(self._mesh.world):
            output_dir.mkdir(parents=True, exist_ok=True)
        found = all_gather_objects(state_file.periodic(output_dir), self._mesh.world)[0]
        if isinstance(resume_from, bool):
            resume_from = found[-1] if resume_from and found else None
        if resume_from is not None:
            self.load_checkpoint(resume_from)
            if self.state.step > self.total_steps:
                raise ValueError(
                    f"The checkpoint is at step {self.state.step}, but max_steps or train_epochs now ends the run at "
                    f"step {self.total_steps}. Raise it, or resume from an earlier checkpoint."
                )
        elif found and self._retention.saves and not self.state.step:
            self._checkpointer.refuse_forgotten_resume(found[-1], self.total_steps)
        self._output.begin(self.state.step, self._retention.saves)

    def _goes_on(self, received: list[int]) -> bool:
        """What any rank has been asked since the last step, all do. `received` has this rank's signals."""
        provider = self.data_provider
        mine: list[float] = [signals.strongest(received), self._is_stopping, bool(provider and provider.has_prompt)]
        numbers, stop_requests, prompts, written = exchange([*mine, self._writer.is_done], self._mesh.world)
        if all(written):
            self._writer.finish()
        if number := signals.strongest([int(number) for number in numbers if number]):
            cause = "Interrupted" if number == signal.SIGINT else "Terminated"
            self._say(f"{cause}. Saved {self._save_periodic()}, from which --resume continues.")
            raise signals.exit_for(number)
        if provider and any(prompts):
            provider.answer(self.model, self.config, self.state.step)
        return not any(stop_requests)

    def _step(self) -> None:
        if not self._base.training:  # a callback may have generated
            self.model.train()
        config = self.config
        step = self.state.step + 1
        epochs, rest = divmod(step, self._stepper.per_epoch)
        self._stepper.take(self.state.step)
        # Read before the state moves on, so that a step that is not finite does not count if it is found at once.
        reports = list(self._stepper.reports()) if _is_due(step, self._log_period) or not rest else []
        self.state.step = step
        if self.lr_scheduler and not isinstance(self.lr_scheduler, ReduceLROnPlateau):
            self.lr_scheduler.step()
        self._report(reports)
        is_due = _is_due(step, config.eval_per_n_steps) or (not rest and _is_due(epochs, config.eval_per_n_epochs))
        is_best = (is_due or step == self.total_steps) and self._evaluate()
        if not rest:
            self._tell("on_epoch_end", epochs)
        if is_best or _is_due(step, config.save_per_n_steps):
            self._save_periodic(in_background=config.async_save)

    def _report(self, reports: Iterable[StepReport]) -> None:
        for report in reports:
            if self._logs:
                self._logs.after_step(report)
            self._tell("on_step_end", report)

    def _choose_log_period(self) -> int:
        """Reading a step's loss makes the host wait for a GPU. Callbacks may need each step's as soon as it ends."""
        (have_callbacks,) = exchange([bool(self.callbacks)], self._mesh.world)
        is_free = self._mesh.device.type == "cpu"
        return self.config.log_per_n_steps or (1 if is_free or any(have_callbacks) else _LOG_PERIOD)

    def _end(self) -> None:
        self._report(self._stepper.reports())
        self._writer.finish()
        if self._evaluate():
            self._save_periodic()
        if self.config.load_best_at_end and self.state.best_checkpoint:
            self._load_best(Path(self.config.output_dir, self.state.best_checkpoint))
        finite.check_weights(self._base, self.state.step)
        if self.state.step >= self.total_steps and self.state.checkpoints and self._mesh.world.rank == 0:
            state_file.mark_finished(Path(self.config.output_dir, self.state.checkpoints[-1]))
        self._tell("on_train_end")

    def _load_best(self, best: Path) -> None:
        if damage := state_file.damage_in(best, self._mesh.world):
            raise OSError(
                f"The best checkpoint cannot be loaded. {damage} The last step is saved in {self._save_periodic()}: "
                "resume from it without load_best_at_end."
            )
        self._checkpointer.load(best, state_file.read(best))
        self._say(f"The model has the weights of {best.name}, the best.")

    def _evaluate(self) -> bool:
        """Once at a step. Returns whether it is the best so far, and must be saved."""
        state = self.state
        if not self.evaluators or state.evaluated_at == state.step:
            return False
        self._report(self._stepper.reports())
        results = self.eval()
        state.evaluated_at = state.step
        if self._logs:
            self._logs.after_evaluation(results)
        self._tell("on_evaluate", results)
        value = self._retention.score(results)
        if value is not None and isinstance(self.lr_scheduler, ReduceLROnPlateau):
            self.lr_scheduler.step(value)
        return self._retention.is_new_best(results)

    def _save_periodic(self, in_background: bool = False) -> Path:
        self._report(self._stepper.reports())
        self._writer.finish()
        self._output.before_periodic_save(self.state.step)
        folder, outdated = self._retention.add()

        def afterwards() -> None:
            if self._mesh.world.rank == 0:
                for old in outdated:
                    state_file.remove(old)
            self._tell("on_save", folder)

        def with_tokenizer() -> None:
            save_tokenizer(self.tokenizer, folder, self._mesh)
            afterwards()

        if in_background:
            write = self._checkpointer.prepare(folder, self.state, outdated, self._writer.host)
            self._writer.start(write, with_tokenizer)
        else:
            with signals.postponing_stop_requests():
                self._checkpointer.save(folder, self.state, self.tokenizer, outdated)
            afterwards()
        return folder

    def stop(self) -> None:
        """Ends the run before its next step. Any rank may call it."""
        self._is_stopping = True

    def eval(self) -> dict[str, Any]:
        """Runs all the evaluators.

        Returns:
            Their metrics, by name. With several evaluators, each count ends in its evaluator's number.
        """
        results = {}
        for number, evaluator in enumerate(self.evaluators, 1):
            for name, value in evaluator.eval().items():
                is_shared = name in COUNTS and len(self.evaluators) > 1
                results[f"{name}_{number}" if is_shared else name] = value
        return results

    def save_model(self, folder: Folder | None = None) -> None:
        """Writes a plain Hugging Face folder or a peft adapter, with the tokenizer.

        Args:
            folder: by default `output_dir`. A result that another run has left there is set aside first.
        """
        folder = Path(self.config.output_dir if folder is None else folder)
        with signals.postponing_stop_requests():
            self._writer.finish()
            self._output.before_writing(folder)
            save_result(self.model, self.tokenizer, self.config, folder)

    def save_checkpoint(self, folder: Folder) -> None:
        """Writes all that the run needs to go on.

        Args:
            folder: where it goes. A kill at any moment leaves the folder's last checkpoint whole.
        """
        with signals.postponing_stop_requests():
            self._writer.finish()
            self._checkpointer.save(Path(folder), self.state, self.tokenizer)

    def load_checkpoint(self, folder: Folder) -> None:
        """Restores a run, which `train` then continues.

        Args:
            folder: a checkpoint, or a folder of them, of which the latest is taken.

        Raises:
            OSError: if it is damaged.
            ValueError: if it is of other data, another model or other settings. The message names them.
        """
        self._writer.finish()
        world = self._mesh.world
        found, stored = state_file.open_intact(Path(folder), world)
        self._return_to(stored.template_date)
        self._record.follow_experts(self._base, stored)
        with failing_together(world):
            stored, notes = self._record.migrated(stored, self._datasets)
            self._record.check(found, stored)
        notes += self._checkpointer.load(found, stored)
        self._record.inherit(stored)
        is_scored_alike = self._record.is_scored_as(stored)
        if stored.state.best_value is not None and not is_scored_alike:
            notes.append("The evaluation has changed, so the search for the best checkpoint starts again.")
        self._retention.resume(stored.state, self._output.resume(found, stored), is_scored_alike)
        self._say(" ".join([f"Resuming from {found}, after step {stored.state.step}.", *notes]))

    def _tell(self, event: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            if method := getattr(callback, event, None):
                method(self, *arguments)

    def _say(self, text: str) -> None:
        """Shows a text that every rank has, once."""
        if self._mesh.world.rank == 0:
            logs.show(text)


def _is_due(count: int, period: int | None) -> bool:
    return bool(period and count % period == 0)
