"""Changes that users make to models. Each applies to a stock model and to a Wiener model in the same way.

A modification takes the model and a list, to which it appends every tensor that its hooks observe.
"""

import types
from operator import attrgetter

import peft
import torch
from torch import nn

from wiener_bert.models.families import get_family


def get_layers(model):
    family = get_family(model.config.model_type)
    return attrgetter("layers" if family.layout is None else f"{family.encoder_name}.layer")(model.base_model)


def find_modules(root, module_class):
    """Return `(parent, name)` of each descendant of that class."""
    pairs = ((parent, name, child) for parent in root.modules() for name, child in parent.named_children())
    return [(parent, name) for parent, name, child in pairs if isinstance(child, module_class)]


def mix_tokens(states):
    return states + states.roll(1, 1).tanh()


def wrap_with_token_mixing(function):
    return lambda x: mix_tokens(function(x))


class TokenMixer(nn.Module):
    def __init__(self, wrapped):
        super().__init__()
        self.wrapped = wrapped

    def forward(self, *args, **kwargs):
        return mix_tokens(self.wrapped(*args, **kwargs))


class MixingLayerNorm(nn.LayerNorm):
    def forward(self, states):
        return mix_tokens(super().forward(states))


def apply_identity(model, observed):
    pass


def add_forward_hook(model, observed):
    parent, name = find_modules(get_layers(model), nn.Linear)[-1]
    getattr(parent, name).register_forward_hook(lambda _, inputs, output: observed.append(output))


def add_pre_hook(model, observed):
    get_layers(model)[-1].register_forward_pre_hook(lambda _, args: (mix_tokens(args[0]), *args[1:]))


def add_backward_hook(model, observed):
    parent, name = find_modules(get_layers(model), nn.LayerNorm)[0]
    getattr(parent, name).register_full_backward_hook(lambda _, inputs, outputs: observed.append(outputs[0]))


def add_backward_pre_hook(model, observed):
    parent, name = find_modules(get_layers(model), nn.LayerNorm)[-1]
    getattr(parent, name).register_full_backward_pre_hook(lambda _, outputs: observed.append(outputs[0]))


def add_base_model_hook(model, observed):
    model.base_model.register_forward_hook(lambda _, inputs, output: observed.append(output[0]))


def add_head_hooks(model, observed):
    for child in model.children():
        if child is not model.base_model and not isinstance(child, nn.CrossEntropyLoss):
            child.register_forward_pre_hook(lambda _, args: observed.extend(args[:1]))


def wrap_embeddings(model, observed):
    model.base_model.embeddings = TokenMixer(model.base_model.embeddings)


def wrap_linear_layer(model, observed):
    parent, name = find_modules(get_layers(model), nn.Linear)[-1]
    setattr(parent, name, nn.Sequential(TokenMixer(getattr(parent, name))))


def subclass_layer_norm(model, observed):
    parent, name = find_modules(get_layers(model), nn.LayerNorm)[-1]
    getattr(parent, name).__class__ = MixingLayerNorm


def patch_forward(model, observed):
    parent, name = find_modules(get_layers(model), nn.Linear)[0]
    linear = getattr(parent, name)
    linear.forward = types.MethodType(lambda self, x: mix_tokens(nn.Linear.forward(self, x)), linear)


def patch_feed_forward(model, observed):
    for module in get_layers(model)[-1].modules():
        for name in ("feed_forward_chunk", "ff_chunk"):
            if method := getattr(module, name, None):
                setattr(module, name, wrap_with_token_mixing(method))


def replace_pooler(model, observed):
    class MeanPooler(nn.Module):
        def forward(self, states):
            return states.mean(1)

    if getattr(model.base_model, "pooler", None) is not None:
        model.base_model.pooler = MeanPooler()


def subclass_base_model(model, observed):
    class MixingModel(type(model.base_model)):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            observed.append(output.last_hidden_state)
            output.last_hidden_state = mix_tokens(output.last_hidden_state)
            return output

    model.base_model.__class__ = MixingModel


def share_layers(model, observed):
    layers = get_layers(model)
    layers[0] = layers[-1]
    layers.append(layers[-1])


def remove_layers(model, observed):
    del get_layers(model)[:]


def add_token_wise_modules(model, observed):
    parent, name = find_modules(get_layers(model), nn.LayerNorm)[-1]
    setattr(parent, name, nn.Sequential(getattr(parent, name), nn.Tanh()))


def add_lora(model, observed):
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear) and "layer" in name]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=names, r=2, init_lora_weights=False), model)


# A model remains allowlisted after the modifications in ALLOWED.
ALLOWED = [apply_identity, share_layers, add_token_wise_modules, add_lora]
ALL = [
    *ALLOWED,
    add_forward_hook,
    add_pre_hook,
    add_backward_hook,
    add_backward_pre_hook,
    add_base_model_hook,
    add_head_hooks,
    wrap_embeddings,
    wrap_linear_layer,
    subclass_layer_norm,
    patch_forward,
    patch_feed_forward,
    replace_pooler,
    subclass_base_model,
    remove_layers,
]
