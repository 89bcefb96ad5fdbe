"""torch's Adam and AdamW, without the import of `torch._dynamo`, which costs each process a second."""

from inspect import unwrap
from typing import Any

import torch

# torch wraps these methods to disable its compiler, and the wrappers import it. Nothing here is compiled.
_WRAPPED_METHODS = ("add_param_group", "zero_grad", "state_dict", "load_state_dict")


def _remove_dynamo_wrappers(optimizer_class: Any) -> Any:
    """Return a subclass of `optimizer_class` whose methods are the undecorated ones."""
    methods = {name: unwrap(getattr(optimizer_class, name)) for name in _WRAPPED_METHODS}
    methods["step"] = torch.no_grad()(unwrap(optimizer_class.step))
    return type(optimizer_class.__name__, (optimizer_class,), methods | {"__module__": __name__})


Adam, AdamW = _remove_dynamo_wrappers(torch.optim.Adam), _remove_dynamo_wrappers(torch.optim.AdamW)
