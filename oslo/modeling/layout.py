"""For the modules that have yet to import `Layout` from `oslo.distributed.layout`, and to call `check_layout`."""

from transformers import PreTrainedModel

from oslo.distributed import layout
from oslo.modeling.passes import check_layout


class Layout(layout.Layout):
    def check_model(self, model: PreTrainedModel) -> None:
        check_layout(model, self)
