"""Construction, validation, loading and saving of the Wiener models of every family."""

import copy
import inspect
import os
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import initialization

from ..attention.function import FUNCTION_NAME
from ..attention.heads import GAINS, Similarity, WienerHeadsMixin, get_heads
from ..attention.module import WienerSelfAttention
from ..saving.checkpoints import PortableModel
from ..utils.internals import StockModelMixin, has_loaded_adapter, mark_initialized, share_sub_configs
from .adapters import warn_if_base_is_unsaved
from .allowlist import record_structure
from .configuration import WienerConfig
from .custom import matches_config, record_custom_callables, restore_nonpersistent_buffers
from .injection import find_attention_modules, inject_attention, replace_dropout_modules
from .projections import align_keys_with_queries, initialize_global_attention, zero_position_embeddings
from .resume_guard import SETTINGS_KEY, add_resume_guards, check_resume_guards

# The tasks whose head pools the input into one vector.
POOLING_TASKS = ("SequenceClassification", "NextSentencePrediction", "MultipleChoice", "ImageClassification")


def get_constructor_options(base_model: Any) -> dict[str, bool]:
    """Return the arguments, other than the config, with which `base_model` was built."""
    stock_class = getattr(base_model, "stock_class", type(base_model))
    options = {
        "add_pooling_layer": getattr(base_model, "pooler", None) is not None,
        "use_mask_token": getattr(getattr(base_model, "embeddings", None), "mask_token", None) is not None,
    }
    return {name: value for name, value in options.items() if name in inspect.signature(stock_class).parameters}


def build_from_weights(source: Any, model_class: type, config: Any, weights: dict[str, Tensor], **custom: Any) -> Any:
    """Build `model_class(config, **custom)` around the tensors in `weights`, without copying them.

    The model has the constructor options, device, mode and generation config of `source`. Unexpected keys are ignored.
    """
    options = get_constructor_options(source) if source.base_model is source else {}
    with torch.random.fork_rng([]), initialization.no_init_weights(), torch.device("cpu"):
        model = model_class(config, **options, **custom)
    model.load_state_dict(weights, strict=False, assign=True)
    model.tie_weights()
    mark_initialized(model)  # Otherwise the `post_init` of an enclosing model would overwrite the weights.
    if model.can_generate():
        model.generation_config = copy.deepcopy(source.generation_config)
    return model.to(source.device).train(source.training)


class WienerPreTrainedModel(PortableModel):
    """The base class of `WienerBertPreTrainedModel` and its equivalents in the other families."""

    config_class: ClassVar[type[WienerConfig]]
    _keep_in_fp32_modules_strict = list(GAINS)

    def __init__(self, config: WienerConfig, *args: Any, **kwargs: Any) -> None:
        self._check_config(config)
        super().__init__(config, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "peft_config":  # PEFT sets `peft_config` when it adds the first adapter.
            warn_if_base_is_unsaved(self)
        super().__setattr__(name, value)

    def post_init(self) -> None:
        """Initialize the weights, and register the hook that checks the saved attention settings on loading."""
        super().post_init()
        self._keys_to_ignore_on_load_unexpected: set[str] = {
            *(self._keys_to_ignore_on_load_unexpected or ()),
            SETTINGS_KEY,
        }
        self.register_load_state_dict_pre_hook(check_resume_guards)

    @classmethod
    def _check_config(cls, config: Any) -> None:
        if getattr(config, "model_type", None) != cls.config_class.model_type:
            expected, actual = cls.config_class.__name__, type(config).__name__
            raise TypeError(f"{cls.__name__} needs a {expected}; got {actual}. {WienerConfig.load_hint}")

    def get_correct_attn_implementation(self, requested_attention: str | None, is_init_check: bool = False) -> str:
        """Select the Wiener attention function.

        Args:
            requested_attention: Ignored.
            is_init_check: Ignored.

        Returns:
            The function's name in Transformers' attention interface.
        """
        return FUNCTION_NAME

    def set_attn_implementation(self, *_: Any, **__: Any) -> None:
        """Do nothing: Wiener attention selects its own kernel."""

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, WienerHeadsMixin):
            module.reset_gains()
        if isinstance(module, WienerSelfAttention) or hasattr(module, "wiener"):
            align_keys_with_queries(module, self.config_class.family)

    def get_wiener_heads(self) -> list[Any]:
        """Return the module that holds the metric and the gains of each attention module, in execution order."""
        return [get_heads(attention) for attention in find_attention_modules(self, self.config_class.family)]

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """Load a Wiener checkpoint, and verify its checksums and gains.

        Args:
            *args: The arguments of `PreTrainedModel.from_pretrained`.
            **kwargs: Its keyword arguments, and `wiener_attention` or `wiener_similarity` if the model was saved with
                custom callables.

        Returns:
            The model, or `(model, loading_info)` with `output_loading_info=True`.
        """
        loaded = super().from_pretrained(*args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        similarity, attention_class = kwargs.get("wiener_similarity"), kwargs.get("wiener_attention")
        for heads in model.get_wiener_heads() if model.config.wiener_custom else []:
            if attention_class not in (None, WienerSelfAttention):
                with torch.random.fork_rng([]):
                    reference = attention_class(model.config, similarity, model.config.wiener_gamma)
                restore_nonpersistent_buffers(heads, reference)
            elif isinstance(similarity, nn.Module):
                restore_nonpersistent_buffers(heads.similarity_function, similarity)
        return loaded

    def _check_loaded_keys(self, missing: set[str], unexpected: set[str]) -> None:
        """Validate the missing and unexpected gain keys. Only modules absent from the checkpoint may lack gains."""
        if any(name.endswith("log_gains") for name in unexpected) and not self.config.wiener_qk_norm:
            raise ValueError("This checkpoint was trained with `wiener_qk_norm=True`, which cannot be turned off.")
        modules = {
            name.rpartition(".")[0].removesuffix(".wiener") for name in missing if name.endswith((*GAINS, "log_gains"))
        }
        missing_weights = [name for name in missing if name.endswith(".weight")]
        are_new = all(any(name.startswith(f"{module}.") for name in missing_weights) for module in modules)
        if modules and (len(modules) == len(self.get_wiener_heads()) or not are_new):
            if unexpected_gains := sorted(name for name in unexpected if name.endswith(GAINS)):
                raise ValueError(
                    f"Unexpected checkpoint key {unexpected_gains[0]!r}: the model has no such buffer in this release "
                    "of Transformers."
                )
            if not any(name.endswith(GAINS) for name in missing):
                raise ValueError("This checkpoint was trained with `wiener_qk_norm=False`, which cannot be turned on.")
            raise ValueError(f"This checkpoint lacks the gains of Wiener attention. {WienerConfig.load_hint}")

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Any] | None = None,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> None:
        """Save the weights, the config and the code that `trust_remote_code=True` loads.

        Args:
            save_directory: The output directory.
            is_main_process: Whether this process writes the files in distributed training.
            state_dict: The weights to save. None selects the model's own.
            push_to_hub: Whether to upload the model too.
            **kwargs: Further arguments of `PreTrainedModel.save_pretrained`.
        """
        self.config.check_settings()
        if not all(matches_config(heads, self.config) for heads in self.get_wiener_heads()):
            raise ValueError(
                "The attention of a layer no longer matches the config, so this model would load as another one. "
                "Build it with `make_bert_model(wiener_attention, wiener_similarity)`, and copy the weights with "
                "`load_state_dict`."
            )
        if not has_loaded_adapter(self):  # With a loaded adapter, Transformers saves only the adapter's weights.
            state_dict = add_resume_guards(self.state_dict() if state_dict is None else state_dict, self.config)
        super().save_pretrained(save_directory, is_main_process, state_dict, push_to_hub, **kwargs)


class WienerModelBase(StockModelMixin, WienerPreTrainedModel):
    """The base class of the Wiener subclass of each stock class. The stock constructor builds the layers.

    Args:
        config: The Wiener config of the family.
        wiener_attention: For BERT, a class that is called as `(config, similarity_function, gamma)`.
        wiener_similarity: A metric or callable that overrides `config.wiener_metric`.
    """

    stock_class: ClassVar[Any]
    # The Wiener class of the base model, if the family has one.
    base_class: ClassVar[Any]
    # The task in the name of the Auto class, such as "MaskedLM". Empty for a base model.
    task: ClassVar[str]
    # If set on a base model, `layer_runner` replaces `run_post_norm_layers`. See `use_cuda_graphs`.
    layer_runner: Callable[..., Tensor] | None = None

    def __init__(
        self,
        config: WienerConfig,
        *args: Any,
        wiener_attention: type[nn.Module] = WienerSelfAttention,
        wiener_similarity: Similarity | None = None,
        **kwargs: Any,
    ) -> None:
        self._check_config(config)
        config = record_custom_callables(config, wiener_attention, wiener_similarity)
        stock_config = config.to_stock()
        share_sub_configs(config, stock_config, FUNCTION_NAME)
        fields = dict(vars(stock_config))
        # Some constructors check the type of their config against `config_class`.
        self.__dict__["config_class"] = type(stock_config)
        try:
            with initialization.no_init_weights():
                self.stock_class.__init__(self, stock_config, *args, **kwargs)
        except KeyError as error:
            if error.args != (FUNCTION_NAME,):
                raise
            raise ValueError(
                f"{self.stock_class.__name__} cannot have Wiener attention: it selects a module class by the name of "
                "the attention implementation, and not a function of Transformers' attention interface."
            ) from error
        del self.__dict__["config_class"]
        # Some constructors modify their config, as that of `BartForCausalLM` does.
        config.__dict__.update({name: x for name, x in vars(stock_config).items() if x is not fields.get(name)})
        # Attention modules keep the stock config, through which they look up the Wiener attention function.
        attentions = set(find_attention_modules(self, config.family))
        for module in self.modules():
            if getattr(module, "config", None) is stock_config and module not in attentions:
                module.config = config
        self.name_or_path = config.name_or_path
        base_class = self.base_class
        has_base = base_class and type(self.base_model) is base_class.stock_class and self.base_model.config is config
        if has_base:
            custom = {"wiener_attention": wiener_attention, "wiener_similarity": wiener_similarity}
            base_model = self.base_class(config, **get_constructor_options(self.base_model), **custom)
            self.config = base_model.config
            setattr(self, self.base_model_prefix, base_model)
        # In a derived family, the task head may also have attention modules.
        if not has_base or config.family.kind == "derived":
            inject_attention(self, wiener_attention, wiener_similarity)
        if self.task == "CausalLM":
            # Transformers infers `loss_type` from the class name, which fails for `LMHeadModel`.
            self.loss_type = "ForCausalLM"
        replace_dropout_modules(self)
        # An empty `stock_structure` keeps a model with custom callables off the allowlist.
        self.stock_structure = {} if config.wiener_custom.keys() - {"penalty"} else record_structure(self)
        self.post_init()
        for attention in find_attention_modules(self, config.family)[-1:] if self.task in POOLING_TASKS else ():
            initialize_global_attention(attention, config.family)
        if self.task in POOLING_TASKS and config.wiener_relative_positions:
            zero_position_embeddings(self.base_model)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "forward" in vars(cls) and "accepts_loss_kwargs" not in vars(cls):
            cls.accepts_loss_kwargs = False  # A custom `forward` is assumed to return a mean loss.
