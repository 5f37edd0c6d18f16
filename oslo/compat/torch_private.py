"""Every use of torch's private attributes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._composable.contract import STATE_KEY
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from oslo.compat.tags import ignoring_tags
from oslo.compat.torch_versions import fsdp_parameter_groups

COMPOSING_FUNCTION = "wrapper"  # the name of the frame that `fully_shard` and `replicate` run in
OVERFLOW_CHECK = torch._amp_foreach_non_finite_check_and_unscale_  # GradScaler's; of (gradients, flag, 1 / scale)


def child(module: nn.Module, path: str) -> Any:
    """`get_submodule` in a tenth of the time, which counts when decoding."""
    found: Any = module
    for name in path.split("."):
        found = found._modules[name]
    return found


def own_parameters(module: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """`named_parameters(recurse=False)` in a fraction of the time, which counts in what every step does."""
    found: dict[int, tuple[str, nn.Parameter]] = {}
    for name, parameter in module._parameters.items():
        if parameter is not None:
            found.setdefault(id(parameter), (name, parameter))
    return list(found.values())


def backward_pass_id() -> int:
    """Tells the running backward pass from every other. -1 outside one."""
    return torch._C._current_graph_task_id()


def at_end_of_backward(function: Callable[[], None]) -> None:
    """Calls the function when the running backward pass has computed all its gradients."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def ddp_parameters(ddp: nn.Module) -> list[nn.Parameter]:
    """Those that a DistributedDataParallel broadcasts and averages. Empty early in its `__init__`."""
    return vars(ddp).get("_module_parameters", [])


def is_joining(ddp: nn.parallel.DistributedDataParallel) -> bool:
    """Whether a DistributedDataParallel is inside `join()`, where a rank without data takes part in its own way."""
    return ddp._join_config.enable


def _fsdp_state(module: nn.Module) -> Any:
    return module._get_fsdp_state()  # type: ignore[operator]  # `fully_shard` has changed its class


def before_fsdp_reduces(module: nn.Module, note: Callable[[nn.Parameter, bool], None]) -> None:
    """Has FSDP2 first call `note` with each of the module's trained parameters, and whether it has a new gradient."""

    def note_and_reduce(group: Any, post_backward: Callable[..., None], *args: Any) -> None:
        reduced = group.fsdp_params if group.reduce_grads else []
        for record in reduced:
            gathered = getattr(record, "_unsharded_param", None)  # absent until the first all-gather
            if gathered is not None and gathered.requires_grad:
                note(record.sharded_param, gathered.grad is not None or record.unsharded_accumulated_grad is not None)
        post_backward(*args)

    for group in fsdp_parameter_groups(_fsdp_state(module)):
        group.post_backward = partial(note_and_reduce, group, group.post_backward)


def has_values(tensor: Tensor) -> bool:
    """False for a subclass that stands for a tensor and has no memory of its own, and for a sparse one."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and tensor.layout == torch.strided


def assert_on_device(condition: Tensor, message: str) -> None:
    """The host does not wait. If it is false, a GPU prints the message and runs nothing that is queued after it."""
    torch._assert_async(condition, message)


def viewed(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def is_output_watched(module: nn.Module, but_from: str | None = None) -> bool:
    """Whether a hook or a wrapper would see what the module returns. Hooks from the file `but_from` do not count."""
    hooks: Any = module._forward_hooks
    if hooks and but_from is not None:
        hooks = [hook for hook in hooks.values() if getattr(hook, "__module__", None) != but_from]
    return bool(
        hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or "forward" in vars(module)
    )


def current_cuda_stream(device_index: int) -> int:
    """Its address. `torch.cuda.current_stream` takes longer than launching a kernel does."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def is_intercepted(module: nn.Module) -> bool:
    """Whether someone would notice if the module were not called."""
    return bool(module._forward_pre_hooks or torch_module._global_forward_pre_hooks) or is_output_watched(module)


def is_hooked(module: nn.Module) -> bool:
    """Whether the module has hooks of its own, as opposed to those on all modules."""
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


def composed_groups(module: nn.Module) -> list[list[int]]:
    """For torch's `fully_shard` and `replicate`: the ranks over which they average the module's gradients."""
    groups = []
    for state in vars(module).get(STATE_KEY, {}).values():
        groups += [group.mesh_info.mesh.mesh.flatten().tolist() for group in fsdp_parameter_groups(state)]
        if hasattr(state, "_ddp"):
            groups.append(dist.get_process_group_ranks(state._ddp.process_group))
    return groups


class Composition(NamedTuple):
    """A call of `fully_shard` or `replicate`."""

    name: str
    module: object
    ranks: list[int]  # over which it will average the gradients


def being_composed(variables: dict[str, Any]) -> Composition | None:
    """Reads the local variables of a frame named `COMPOSING_FUNCTION`. None if it is another function's."""
    if "registry_item" not in variables:
        return None
    options = variables["kwargs"]
    mesh = options.get("mesh") or options.get("device_mesh")
    group = options.get("process_group") or dist.group.WORLD
    ranks = mesh.mesh.flatten().tolist() if mesh else dist.get_process_group_ranks(group)
    return Composition(variables["func"].__name__, variables["module"], ranks)


def with_local_tensor(outline: Any, local: Tensor) -> Any:
    """A DTensor like `outline` around `local`, which may be on another device than the mesh's."""
    return type(outline)(local, outline._spec, requires_grad=False)


def finish_fsdp_backward(root: nn.Module) -> None:
    """Does what FSDP2 does at the end of a backward pass: reduces the gradients that are waiting, and reshards."""
    _fsdp_state(root)._root_post_backward_final_callback()


def forward_hook_tables(module: nn.Module | None = None) -> tuple[dict[int, Any], dict[int, Any]]:
    """The live tables of the hooks that run before and after the module's `forward`, or with None every module's."""
    if module is None:
        return torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks
    return module._forward_pre_hooks, module._forward_hooks


def member_tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """The live tables of the module's own children, parameters and buffers."""
    return module._modules, module._parameters, module._buffers


def count_of_writes(tensor: Tensor) -> int:
    """The number of in-place operations on the tensor, except through `.data`. Zero for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def group_timeout(group: dist.ProcessGroup) -> timedelta | None:
    """How long the group's collectives on the host wait. None unless gloo carries them."""
    try:
        backend = group._get_backend(torch.device("cpu"))
    except RuntimeError:
        return None
    return backend.options._timeout if isinstance(backend, dist.ProcessGroupGloo) else None


@contextmanager
def substituted(module: nn.Module, name: str, value: Tensor) -> Iterator[None]:
    """Makes the module compute with `value`, which may have a history, in place of a parameter."""
    parameters: dict[str, Any] = module._parameters
    original = parameters[name]
    parameters[name] = value
    try:
        yield
    finally:
        parameters[name] = original


def stand_in(module: nn.Module, cls: type, **parts: Tensor | nn.Module) -> Any:
    """An instance of the class in training mode, with the module's plain attributes and these parts, and no hooks."""
    made: Any = object.__new__(cls)
    nn.Module.__init__(made)
    vars(made).update({name: value for name, value in vars(module).items() if name not in (*vars(made), "forward")})
    vars(made).update(parts)
    return made


def pipeline_order(is_zero_bubble: bool, ranks: int, micro_batches: int) -> list[list[tuple[str, int, int]]]:
    """Each rank's passes, as (kind, chunk, micro-batch), in torch's schedule for two chunks on each rank."""
    from torch.distributed.pipelining import ScheduleInterleaved1F1B, ScheduleZBVZeroBubble

    # To work out every rank's order, a schedule asks its stages for nothing but the sizes.
    stage: Any = SimpleNamespace(num_stages=2 * ranks, group_size=ranks, group_rank=0, submod=None)
    schedule: type = ScheduleZBVZeroBubble if is_zero_bubble else ScheduleInterleaved1F1B
    # Adding its own messages to the order would take a second for 16 ranks.
    schedule = type(schedule.__name__, (schedule,), {"_prepare_schedule_with_comms": lambda *_, **__: None})
    order: dict[int, list[Any]] = schedule([stage, stage], micro_batches).pipeline_order
    return [
        [(action.computation_type.value, action.stage_index, action.microbatch_index) for action in actions if action]
        for _, actions in sorted(order.items())
    ]


def start_fake_world(rank: int, size: int) -> None:
    """Makes this process one rank of a default group whose other ranks do not exist."""

    def create(common: Any, options: Any) -> Any:
        return torch._C._distributed_c10d.FakeProcessGroup._create_internal(common.group_rank, common.group_size)

    if not hasattr(dist.Backend, "FAKE_META"):  # torch's own name for it leaves that device out
        dist.Backend.register_backend("fake_meta", create, extended_api=True, devices=["cpu", "meta"])
    dist.init_process_group("fake_meta", store=dist.HashStore(), rank=rank, world_size=size)


class WatchesOperators(TorchDispatchMode):
    """While it is entered, every operator goes through `run`, in the backward pass too."""

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return self.run(func, args, kwargs or {})


class LazyTensor(Tensor):
    """A tensor with a shape and no values. Any operator that is given it gets the result of `build` in its place.

    Attributes:
        refusal_of_writes: if a subclass has one, nothing is kept and each operator gets a new result. A write would be
            lost, so it raises a `ValueError` with this message.
    """

    refusal_of_writes: ClassVar[str | None] = None
    was_used = False  # by an operator
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def with_shape(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Self:
        made: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        made._built = []  # shared with its aliases
        return made

    def build(self) -> Tensor:
        raise NotImplementedError

    def value(self) -> Tensor:
        """The result of `build`, which runs once unless the tensor is read-only."""
        if self.refusal_of_writes is not None:
            return self.build()
        built: list[Tensor] = vars(self)["_built"]
        if not built:
            built.append(self.build())
        return built[0]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if cls.refusal_of_writes is not None:
            if func._schema.is_mutable and isinstance(args[0], cls):
                raise ValueError(cls.refusal_of_writes)
        elif _gives_all_of_it(func, args):
            alias = cls.with_shape(args[0].shape, args[0].dtype, args[0].device)
            vars(alias).update(vars(args[0]))
            return alias
        elif torch.is_inference_mode_enabled():
            # Operators that are made of others come here whole then, even a `to` that has nothing to do.
            result = func.decompose(*args, **kwargs or {})
            if result is not NotImplemented:
                return result

        def value_of(lazy: LazyTensor) -> Tensor:
            lazy.was_used = True
            return lazy.value()

        args, kwargs = tree_map_only(LazyTensor, value_of, (args, kwargs or {}))
        return func(*args, **kwargs)


def _gives_all_of_it(func: Any, args: Any) -> bool:
    """As when gradient checkpointing detaches a block's arguments, or a model slices a mask from end to end."""
    aten = torch.ops.aten
    if func is not aten.slice.Tensor:
        return func in (aten.detach.default, aten.alias.default)
    tensor, dim, *bounds = args if len(args) > 1 else (args[0], 0)
    everything = range(tensor.shape[dim])
    return everything[slice(*bounds, *[None] * (3 - len(bounds)))] == everything


def group_among(arguments: Iterable[Any]) -> dist.ProcessGroup:
    """Of a collective operator."""
    return dist.ProcessGroup.unbox(next(one for one in arguments if isinstance(one, torch.ScriptObject)))


class SharesOverflow(torch.amp.GradScaler):
    def share(self, overflows: Tensor) -> None:
        """Gets a count that is zero if this rank's gradients are finite, and may add to it."""

    def _unscale_grads_(
        self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        with ignoring_tags():  # by which torch's own scaler shares the flag of each dtype, in an exchange for each
            found = super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)
        total = sum((count.to(found_inf.device) for count in found.values()), torch.zeros_like(found_inf))
        self.share(total)
        return {found_inf.device: total.clamp_(max=1)}


def whole_storage(view: Tensor) -> Tensor:
    """All the memory that the tensor is a view of, flat, with the gradient of the tensor that owns it."""
    owner = view if view._base is None else view._base  # inference mode keeps no record of it, and needs none
    return owner.as_strided((owner.untyped_storage().nbytes() // owner.element_size(),), (1,), 0)
