"""The slow imports, done once in the process that ranks fork from."""

import deepspeed  # noqa: F401

import oslo.modeling.classes
from tests.support import models

for name in models.LANGUAGE_MODELS:
    getattr(oslo, name)
