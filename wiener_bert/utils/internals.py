"""Every use of a private API of PyTorch, Transformers or accelerate. Check this module when one of them is upgraded."""

import itertools
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils.module_tracker import ModuleTracker
from transformers import CONFIG_MAPPING
from transformers.utils import output_capturing

# Transformers installs these hooks to record outputs, or to set `requires_grad` on the embeddings.
PASSIVE_HOOK_NAMES = ("output_capturing_hook", "make_inputs_require_grads")

_get_hook_dicts = operator.itemgetter("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def is_functorch_active() -> bool:
    """Return whether a `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def assume_condition(condition: bool) -> None:
    """Assert a condition on a data-dependent size, so that `torch.compile` can assume it."""
    torch._check(condition)


def get_children(module: nn.Module) -> dict[str, Any]:
    """Return the child modules by name. This is several times as fast as `named_children` or attribute access."""
    return module._modules


def get_descendant(module: Any, path: list[str]) -> nn.Module:
    """Return what `module.get_submodule(".".join(path))` returns, several times as fast."""
    for name in path:
        module = module._modules[name]
    return module


def list_descendants(roots: list[Any]) -> tuple[list[nn.Module], tuple[str | None, ...]]:
    """Return `roots` and their descendants in breadth-first order, and the child names, with None after each parent."""
    modules, names = [root for root in roots if root is not None], list[str | None]()
    for module in modules:
        if children := module._modules:
            modules += [child for child in children.values() if child is not None]
            names += children
        names.append(None)
    return modules, tuple(names)


def get_parameters(module: nn.Module) -> dict[str, Any]:
    """Return the module's own parameters by name."""
    return module._parameters


def get_buffers(module: nn.Module) -> dict[str, Any]:
    """Return the module's own buffers by name."""
    return module._buffers


def _is_passive_hook(hook: Any) -> bool:
    # `FlopCounterMode` uses `ModuleTracker` hooks only to attribute its counts to modules.
    if isinstance(getattr(hook, "__self__", None), ModuleTracker):
        return True
    if getattr(hook, "is_token_wise", False):  # This package marks its own hooks with `is_token_wise`.
        return True
    is_from_transformers = getattr(hook, "__module__", "").startswith("transformers.")
    return is_from_transformers and getattr(hook, "__name__", "") in PASSIVE_HOOK_NAMES


def has_user_hooks(module_attributes: list[dict[str, Any]]) -> bool:
    """Return whether a module has a hook that can read or change its tensors, given the `vars` of each module."""
    hook_dicts = filter(None, itertools.chain.from_iterable(map(_get_hook_dicts, module_attributes)))
    return not all(_is_passive_hook(hook) for hooks in hook_dicts for hook in hooks.values())


def has_global_hooks() -> bool:
    """Return whether a hook is registered for all modules."""
    registries = (
        torch_module._global_forward_pre_hooks,
        torch_module._global_forward_hooks,
        torch_module._global_backward_pre_hooks,
        torch_module._global_backward_hooks,
    )
    return not all(_is_passive_hook(hook) for hooks in registries for hook in hooks.values())


def mark_initialized(module: nn.Module) -> None:
    """Prevent Transformers from initializing the weights of `module` and its descendants again."""
    for descendant in module.modules():
        descendant._is_hf_initialized = True  # type: ignore[assignment]


def is_initialized(weight: Tensor) -> bool:
    """Return whether Transformers has loaded `weight` from a checkpoint."""
    return getattr(weight, "_is_hf_initialized", False)


def has_loaded_adapter(model: nn.Module) -> bool:
    """Return whether `add_adapter` or `load_adapter` has put a PEFT adapter into a Transformers model."""
    return getattr(model, "_hf_peft_config_loaded", False)


def get_checkpoint_function(layer: Any) -> Callable[..., Tensor] | None:
    """Return the activation checkpointing function that a Transformers layer would use in this call, if any."""
    is_enabled = layer.training and getattr(layer, "gradient_checkpointing", False) and torch.is_grad_enabled()
    return layer._gradient_checkpointing_func if is_enabled else None


def copy_gradient_checkpointing(source: Any, target: Any) -> None:
    """Enable gradient checkpointing in the Transformers model `target` if `source` has it, with the same options."""
    if modules := [module for module in source.modules() if getattr(module, "gradient_checkpointing", False)]:
        options = getattr(getattr(modules[0], "_gradient_checkpointing_func", None), "keywords", None)
        target.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options)


def is_collecting_attentions() -> bool:
    """Return whether the hooks of a running Transformers model record attention weights."""
    collector = output_capturing._active_collector
    if torch.compiler.is_compiling() and not collector.compiling:  # A context variable cannot be traced.
        return False
    return any(name.endswith("attentions") for name in collector.get() or ())


def get_auto_class_table(auto_class: Any) -> dict[str, Any]:
    """Return the mapping of an Auto class from model type to class name, without importing those classes."""
    return auto_class._model_mapping._model_mapping


def add_config_resolver(register_config: Callable[[str], bool]) -> None:
    """Make `AutoConfig` call `register_config(model_type)` for an unknown type. It returns True on success."""

    class ResolvingDict(dict[str, Any]):
        def __contains__(self, model_type: Any) -> bool:
            return super().__contains__(model_type) or register_config(model_type)

    CONFIG_MAPPING._extra_content = ResolvingDict(CONFIG_MAPPING._extra_content)


def share_sub_configs(source: Any, target: Any, attention_name: str) -> None:
    """Give the config `target` the sub-config objects of `source`, with the attention function `attention_name`."""
    for name in source.sub_configs:
        setattr(target, name, getattr(source, name, None))
    target._attn_implementation = attention_name


def get_shared_state(state_class: Any) -> dict[str, Any]:
    """Return the dict that all instances of one of accelerate's state classes share."""
    return state_class._shared_state


def _ignore_16_bit_casts(buffer: Any) -> None:
    """Override `to` on this tensor, because FSDP casts with `buffer.data = buffer.to(...)` and bypasses `_apply`.

    A tensor subclass would break `torch.compile` and fake tensors. Copies and pickles are plain tensors.
    """

    def convert(*args: Any, **kwargs: Any) -> Tensor:
        result = Tensor.to(buffer, *args, **kwargs)
        return result if result.element_size() >= 4 else Tensor.to(buffer, result.device)

    buffer.to = convert
    buffer.__deepcopy__ = lambda _: buffer.detach().clone()
    buffer.__reduce_ex__ = lambda protocol: buffer.detach().__reduce_ex__(protocol)


class Float32BuffersMixin(nn.Module):
    """Keeps the buffers named in `float32_buffer_names` in at least float32 when the module is cast."""

    float32_buffer_names: tuple[str, ...] = ()

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if name in self.float32_buffer_names and type(tensor) is Tensor:
            _ignore_16_bit_casts(tensor)
        super().register_buffer(name, tensor, persistent)

    def _get_float32_buffers(self) -> dict[str, Any]:
        return {name: self._buffers[name] for name in self.float32_buffer_names if name in self._buffers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name, buffer in self._get_float32_buffers().items():
            self.register_buffer(name, buffer)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        originals = self._get_float32_buffers()
        super()._apply(fn, recurse)
        for name, result in self._get_float32_buffers().items():
            self.register_buffer(name, result if result.element_size() >= 4 else originals[name].to(result.device))
        return self


class FixedAttentionConfigMixin:
    """Fixes a config's attention implementation to `attention_name`, and allows `output_attentions`."""

    attention_name: Any

    @property
    def _attn_implementation(self) -> str:
        return self.attention_name

    @_attn_implementation.setter
    def _attn_implementation(self, _: str | None) -> None:
        """Ignore the requested implementation."""

    @property
    def _attn_implementation_internal(self) -> str:
        return self.attention_name

    @_attn_implementation_internal.setter
    def _attn_implementation_internal(self, name: str | None) -> None:
        # Only the constructor of a stock model assigns `attention_name` here, so reject it.
        if name == self.attention_name:
            raise ValueError(f"A stock class cannot take a {type(self).__name__}: use the WienerBert or Auto classes.")

    @property
    def output_attentions(self) -> bool:
        return self._output_attentions

    @output_attentions.setter
    def output_attentions(self, value: bool) -> None:
        # Bypass the setter of `PreTrainedConfig`, which accepts True only with the eager implementation.
        self._output_attentions = value


class StockModelMixin:
    """Makes Transformers treat a subclass of `stock_class` like that class, although it is defined elsewhere."""

    stock_class: ClassVar[Any]
    task: ClassVar[str]

    def _initialize_weights(self, module: nn.Module, *_: Any) -> None:
        # For external classes, Transformers would skip modules without parameters of their own. Some families
        # initialize their children through those.
        super()._initialize_weights(module)  # type: ignore[misc]

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        # Delegate to `stock_class`, because Transformers inspects the source file of the class.
        return cls.stock_class._can_set_experts_implementation()

    def _get_name(self) -> str:
        # With label smoothing, Trainer shifts the labels only for a name in `MODEL_FOR_CAUSAL_LM_MAPPING_NAMES`.
        return self.stock_class.__name__ if self.task == "CausalLM" else super()._get_name()  # type: ignore[misc]


class TrainerInternalsMixin:
    """Gives public names to the private methods of `Trainer` that its subclasses call or override."""

    args: Any

    def on_model_saved(self, output_directory: str) -> None:
        """Called after each save of the model, checkpoints included."""

    def push_checkpoint(self, checkpoint_directory: str) -> None:
        """Called after each checkpoint if `args.push_to_hub` is set."""
        super()._push_from_checkpoint(checkpoint_directory)  # type: ignore[misc]

    def load_checkpoint_weights(self, checkpoint_directory: str) -> None:
        self._load_from_checkpoint(checkpoint_directory)  # type: ignore[attr-defined]

    def save_without_pushing(self) -> None:
        self.save_model(_internal_call=True)  # type: ignore[attr-defined]

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        super()._save(output_dir, state_dict)  # type: ignore[misc]
        self.on_model_saved(output_dir or self.args.output_dir)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        self.push_checkpoint(checkpoint_folder)
