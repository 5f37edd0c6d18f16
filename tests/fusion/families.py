"""Tiny models of any type, plain and fused, with the same weights."""

import copy

import torch

from oslo.families import tiny
from oslo.modeling.mixin import drop_in
from oslo.verification.check import class_for
from oslo.verification.defaults import default_config
from tests.support.compare import backward, gradients


def plain(model_type, **switches):
    config = default_config(model_type, **switches)
    cls = class_for(config)
    return tiny.random_model(cls, tiny.tiny_config(cls, config, blocks=2)).train()


def twin(model):
    """An unfused copy that has oslo's methods."""
    made = tiny.random_model(drop_in(type(model)), copy.deepcopy(model.config))
    made.load_state_dict(model.state_dict())
    return made.train()


def pair(model_type, **switches):
    theirs = plain(model_type, **switches)
    return twin(theirs).fuse(), theirs


def step(model):
    model.zero_grad()
    return backward(model, tiny.labelled_batch(model)), gradients(model)


def generated_logits(model):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    model.config.output_router_logits = False
    prompts = tiny.padded_tokens(model, "left")
    return torch.stack(
        model.eval().generate(**prompts, **options, output_logits=True, return_dict_in_generate=True).logits
    )
