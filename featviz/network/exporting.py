"""A model with its edits, as a file that PyTorch alone can run.

It holds none of the user's paths or source code.
"""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from featviz.errors import FeatvizError, brief
from featviz.network.borrow import plain_torch, set_mode
from featviz.network.copies import copy_module, own_tensor
from featviz.network.devices.placement import move
from featviz.network.edits import buffers_of_edits
from featviz.network.network import Network
from featviz.network.outputs import tensors_in
from featviz.network.probing.probe import probe_pictures


@plain_torch()
def exported(net: Network) -> bytes:
    """A `.pt2` file for the CPU and any batch size. It is loaded again, and checked."""
    if net.has_own_forward:
        raise FeatvizError(
            "a model that is called through forward= can't be exported as it is.",
            "Put that call into the forward() of a class of your own.",
        )
    module = copy_module(net.module, own_tensor)
    set_mode(module, training=False)
    move(module, torch.device("cpu"))
    module.register_forward_hook(lambda _module, _args, output: _plain(output))
    inputs, file = net.normalize(probe_pictures(net.shape)).to(net.weight.dtype), io.BytesIO()
    try:
        program = torch.export.export(
            module, (inputs,), dynamic_shapes=({0: torch.export.Dim.AUTO},), strict=False
        )
        _forget_the_source(program)
        torch.export.save(program, file)
        _check(torch.export.load(io.BytesIO(file.getvalue())), module, inputs)
    except Exception as error:
        raise FeatvizError(
            f"torch.export can't capture {net.name} ({brief(error)}).",
            "In Python, fv.remove(...).module has the edit, and can be pickled.",
        ) from error
    return file.getvalue()


def holds(path: Path, content: bytes) -> bool:
    """Whether this file is that very export: the same graph and the same weights."""
    try:
        return _members(path) == _members(io.BytesIO(content))
    except (OSError, zipfile.BadZipFile):
        return False


def _members(file: Path | IO[bytes]) -> dict[str, bytes]:
    """Without the archive's own dates and id, which differ each time that it is written."""
    with zipfile.ZipFile(file) as archive:
        names = [x for x in archive.namelist() if not x.endswith("/serialization_id")]
        return {name: archive.read(name) for name in names}


def _plain(output: Any) -> Any:
    """In Python's own containers, since a file that names a library's class needs that library."""
    if output is None or isinstance(output, Tensor | int | float | str | torch.SymInt):
        return output
    if isinstance(output, Mapping):
        return {key: _plain(item) for key, item in output.items()}
    if isinstance(output, list):
        return [_plain(item) for item in output]
    if isinstance(output, tuple):
        return tuple(_plain(item) for item in output)
    return dict(tensors_in(output))


def _forget_the_source(program: ExportedProgram) -> None:
    """Each step notes the files, lines and classes that it came from. It needs only its shape."""
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta = {key: value for key, value in node.meta.items() if key == "val"}


@torch.no_grad()
def _check(loaded: ExportedProgram, module: nn.Module, inputs: Tensor) -> None:
    """A concept needn't fire on these pictures, so each edit must also be found in the graph."""
    buffers = loaded.graph_signature.inputs_to_buffers
    read = {buffers[x.name] for x in loaded.graph.nodes if x.name in buffers and x.users}
    read_here = {id(module.get_buffer(name)) for name in read}
    for layer, own in buffers_of_edits(module):
        if read_here.isdisjoint(map(id, own)):
            raise ValueError(f"its graph lacks the edit of '{layer}'")
    results = (
        [x for _, x in tensors_in(one(inputs[[0, 1, 0]]))] for one in (loaded.module(), module)
    )
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
