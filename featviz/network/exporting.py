"""A model with its edits, as a file that PyTorch alone can run."""

from __future__ import annotations

import io

import torch

from featviz.errors import FeatvizError, brief
from featviz.network.copies import copy_module
from featviz.network.devices.placement import move
from featviz.network.network import Network
from featviz.network.outputs import tensors_in
from featviz.network.probing.probe import probe_pictures


def exported(net: Network) -> bytes:
    """A `.pt2` file for the CPU and any batch size. It is loaded again, and checked."""
    if net.has_own_forward:
        raise FeatvizError(
            "a model that is called through forward= can't be exported as it is.",
            "Put that call into the forward() of a class of your own.",
        )
    module = copy_module(
        net.module,
        lambda x: type(x)(x.detach().clone()) if isinstance(x, torch.nn.Parameter) else x.clone(),
    ).eval()
    move(module, torch.device("cpu"))
    inputs, file = net.normalize(probe_pictures(net.shape)).to(net.weight.dtype), io.BytesIO()
    try:
        program = torch.export.export(
            module, (inputs,), dynamic_shapes=({0: torch.export.Dim.AUTO},)
        )
        torch.export.save(program, file)
        loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
        with torch.no_grad():
            results = (
                [x for _, x in tensors_in(one(inputs[[0, 1, 0]]))] for one in (loaded, module)
            )
            torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    except Exception as error:
        raise FeatvizError(
            f"torch.export can't capture {net.name} ({brief(error)}).",
            "In Python, fv.remove(...).module has the edit, and can be pickled.",
        ) from error
    return file.getvalue()
