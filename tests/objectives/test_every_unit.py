"""Every kind of unit reads as under a plain hook, and can be removed. A new kind needs a row."""

import copy
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import featviz as fv
from featviz.network.exporting import exported
from featviz.objectives import Objective, Unit
from featviz.objectives.concepts import ConceptCode
from featviz.objectives.mixture import Mixture
from featviz.objectives.terms import Match, Term
from tests.conftest import SMALL, records
from tests.nets import Made, Small, output_of, save_describer, three_heads, wrap
from tests.pretend_gpu import a_gpu, assert_steps_never_wait, gpu_device, slack

PHOTOS = torch.rand(5, 3, 16, 16, generator=torch.Generator().manual_seed(0))
WAY = torch.linspace(-1, 2, 8)


@dataclass
class Case:
    net: fv.Network
    objective: object
    module: str  # where a plain hook reads it
    read: Callable  # that module's tensor -> a score for each photo
    removed: Callable | None  # that tensor -> what removal leaves of it
    enters: bool = False  # the tensor is the module's input

    def call(self, module, to="cpu"):
        inputs = self.net.normalize(PHOTOS).to(to)
        if hasattr(module, "get_image_features"):
            return module.get_image_features(pixel_values=inputs).pooler_output
        return module(inputs)

    @torch.no_grad()
    def tensor_and_output(self, module, change=lambda x: x):
        kept, part = [], module.eval().get_submodule(self.module)

        def hook(_, args, output=None):
            kept.append(change((args[0] if self.enters else output).clone()))
            return kept[-1].clone()

        with (part.register_forward_pre_hook if self.enters else part.register_forward_hook)(hook):
            output = self.call(module)
        return kept[0], output


def zeroing(*place):
    def change(x):
        x[(slice(None), *place)] = 0
        return x

    return change


def projecting(way):
    way = F.normalize(way, dim=0)
    return lambda x: x - (x.movedim(1, -1) @ way[:, None] * way).movedim(-1, 1)


def conv(objective, read, removed):
    return lambda _: Case(wrap(Small()), objective, "conv2", read, removed)


def vit(*row):
    model = {"img_size": 16, "patch_size": 4, "depth": 3, "num_classes": 4}
    return lambda _: Case(wrap(timm.create_model("test_vit", **model)), *row)


def prompt(folder):
    import transformers

    save_describer(folder)
    net = fv.load(f"hf:{folder}", device="cpu", precision="fp32")
    tokens = transformers.AutoTokenizer.from_pretrained(folder)("a cat", return_tensors="pt")
    way = net.module.get_text_features(**tokens).pooler_output[0].detach()
    return Case(
        net,
        fv.text("a cat"),
        "visual_projection",
        lambda x: F.cosine_similarity(x, way[None]),
        projecting(way),
    )


def feature(folder):
    rows, bias = torch.linalg.qr(torch.randn(8, 8))[0], torch.full((8,), 0.4)
    state = {"encoder.final_block.0.weight": rows, "encoder.final_block.0.bias": bias}
    torch.save(state | {"dictionary._weights": rows}, folder / "sae.pt")

    def codes(x):
        return (torch.einsum("bchw,c->bhw", x, rows[2]) + bias[2]).relu()

    return Case(
        wrap(Small()),
        fv.feature("conv2", folder / "sae.pt", 2, k=0),
        "conv2",
        lambda x: codes(x).mean((1, 2)),
        # It moves a thousandth past zero, so that rounding leaves no code.
        lambda x: x - 1.001 * codes(x)[:, None] * rows[2, :, None, None],
    )


def concept(_):
    """Its two parts are at right angles, so that each code is a plain dot product."""
    ways, neutral = torch.linalg.qr(torch.randn(8, 8))[0][:2], torch.randn(8) / 10
    net = wrap(Small())
    ways *= (output_of(net.module, "conv2", PHOTOS).mean((0, 2, 3)) @ ways.T).sign()[:, None]
    mixture = Mixture(ways, torch.zeros(8), neutral, ways[:0], torch.zeros(0))

    def removed(x):
        rows = x.movedim(1, -1)
        codes = (rows @ ways.T).relu()
        left, total = rows - codes @ ways, codes.sum(-1, keepdim=True)
        fit = (total / left.norm(dim=-1, keepdim=True)).clamp(max=1).square()
        portion = (codes[..., :1] / total).nan_to_num() * fit
        rows = rows - codes[..., :1] * ways[0] + portion * (neutral - left)
        return (rows - (rows @ ways[0]).relu()[..., None] * ways[0]).movedim(-1, 1)

    objective = Objective(lambda _: iter([Unit.of(ConceptCode("conv2", "made", 0, mixture))]))
    return Case(
        net, objective, "conv2", lambda x: (x.movedim(1, -1) @ ways[0]).amax((1, 2)), removed
    )


def region(_):
    net, photo = wrap(Small()), PHOTOS[0].clone()
    photo[:, :6] = 1
    objective = fv.region(net, photo, (0, 0, 0.375, 1), "conv2")

    def read(x):
        cosines = F.cosine_similarity(x, objective.vector[:, None, None]).clamp(min=0.1)
        return (x.movedim(1, -1) @ objective.vector * cosines**2).amax((1, 2))

    return Case(net, objective, "conv2", read, projecting(objective.vector))


TABLE = {
    "concept": concept,
    "region": region,
    "channel": conv(fv.channel("conv2", 3), lambda x: x[:, 3].mean((1, 2)), zeroing(3)),
    "peak": conv(fv.channel("conv2", 3, pool="max"), lambda x: x[:, 3].amax((1, 2)), zeroing(3)),
    "neuron": conv(fv.neuron("conv2", 3, at=(1, 6)), lambda x: x[:, 3, 1, 6], zeroing(3, 1, 6)),
    "layer": conv(fv.layer("conv2"), lambda x: x.square().mean((1, 2, 3)), zeroing()),
    "direction": conv(fv.direction("conv2", WAY), lambda x: x.mean((2, 3)) @ WAY, projecting(WAY)),
    "peak_direction": conv(
        fv.direction("conv2", WAY, pool="max"),
        lambda x: (x.movedim(1, -1) @ WAY).amax((1, 2)),
        projecting(WAY),
    ),
    "custom": conv(
        fv.custom("conv2", lambda x: x.amax((1, 2, 3))), lambda x: x.amax((1, 2, 3)), None
    ),
    "token": vit(
        fv.channel("blocks.1", 3, token="cls"), "blocks.1", lambda x: x[:, 0, 3], zeroing(0, 3)
    ),
    "neuron of tokens": vit(
        fv.neuron("blocks.1", 3, at=(1, 2)), "blocks.1", lambda x: x[:, 7, 3], zeroing(7, 3)
    ),
    "channel of tokens": vit(
        fv.channel("blocks.1", 3), "blocks.1", lambda x: x[:, 1:, 3].mean(1), zeroing(..., 3)
    ),
    "head": vit(
        fv.head("blocks.1.attn", 1),
        "blocks.1.attn.proj",
        lambda x: x[:, 1:, 32:].norm(dim=2).mean(1),
        zeroing(..., slice(32, 64)),
        True,
    ),
    "text": prompt,
    "feature": feature,
}
pytestmark = pytest.mark.filterwarnings("ignore:the dictionary's error")


@pytest.fixture(params=TABLE)
def case(request, tmp_path):
    return TABLE[request.param](tmp_path)


def scores(net, objective):
    (found,) = fv.exemplars(net, objective, PHOTOS)
    return torch.tensor([x.activation for x in sorted(found.strongest, key=lambda x: x.index)])


def test_every_kind_has_a_row():
    def kinds(parent):
        return {x for child in parent.__subclasses__() for x in {child} | kinds(child)}

    fv.feature, fv.head  # noqa: B018 (imports their kinds)
    # A match is a method's comparison with a photo, and no unit of a model.
    assert {x.kind for x in kinds(Term) if not issubclass(x, Match)} <= TABLE.keys()


def test_its_reading_equals_a_plain_hooks(case):
    wanted = case.read(case.tensor_and_output(case.net.module)[0])
    assert wanted.abs().min() > 1e-4
    assert torch.allclose(scores(case.net, case.objective), wanted, atol=1e-5)


@pytest.mark.filterwarnings("ignore:the dictionary's error")
@pytest.mark.lengthy
def test_a_gpu_reads_draws_and_removes_it_alike(case, either_gpu):
    def figures(device):
        net = wrap(case.net.module, case.net.shape, device=device, forward=case.net._forward)
        net.normalize = case.net.normalize
        edited = fv.remove(net, case.objective) if case.removed else net
        (drawn,) = fv.render(net, case.objective, steps=2)
        return [drawn.activation, *(scores(x, case.objective).mean().item() for x in (net, edited))]

    wanted = figures("cpu")
    for mps in (False, True):
        with a_gpu(mps=mps) as gpu:
            assert figures("cuda") == pytest.approx(wanted, rel=1e-2, abs=slack(1e-4))
        assert_steps_never_wait(gpu)


def test_once_removed_it_reads_zero_and_the_rest_stays(case):
    if case.removed is None:
        with pytest.raises(fv.FeatvizError, match="can't be removed"):
            fv.remove(case.net, case.objective)
        return
    before = case.tensor_and_output(case.net.module)
    edited = fv.remove(case.net, case.objective)
    assert scores(edited, case.objective).abs().max() < 1e-4
    wanted = case.tensor_and_output(case.net.module, case.removed)
    assert not torch.equal(wanted[0], before[0])
    got = case.tensor_and_output(edited.module)
    assert torch.allclose(got[1], wanted[1], atol=1e-4)
    assert torch.allclose(got[0], wanted[0], atol=1e-4)
    assert torch.equal(case.tensor_and_output(case.net.module)[1], before[1])
    assert not any(x._forward_hooks or x._forward_pre_hooks for x in case.net.module.modules())


def tensors_pickled(module):
    found = []

    class Listing(pickle.Pickler):
        def persistent_id(self, value):
            if not isinstance(value, torch.Tensor):
                return None
            found.append(value)
            return len(found)

    Listing(io.BytesIO()).dump(module)
    return set(map(id, found))


@pytest.mark.parametrize("case", [x for x in TABLE if x != "custom"], indirect=True)
@torch.no_grad()
def test_without_it_a_module_is_an_ordinary_one(case, either_gpu):
    module = fv.remove(case.net, case.objective).module.eval()
    wanted = case.tensor_and_output(case.net.module, case.removed)[1]
    assert repr(module) == repr(case.net.module)
    module.load_state_dict(case.net.module.state_dict())
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.allclose(case.call(twin), wanted, atol=1e-4)
    for dtype, error in ((torch.float64, 1e-4), (torch.bfloat16, 0.1)):
        got = case.call(copy.deepcopy(module).to(dtype), dtype)
        assert got.dtype == dtype and torch.allclose(got.float(), wanted, atol=error)
    with a_gpu():
        moved = case.call(module.to(gpu_device()), gpu_device())
        assert torch.allclose(moved.cpu(), wanted, atol=slack(1e-4))
        # No tensor lies where `to`, `map_location` and `DataParallel` wouldn't find it.
        assert tensors_pickled(module) == set(map(id, [*module.parameters(), *module.buffers()]))


@pytest.mark.parametrize(
    "case", ["concept", "direction", "feature", "neuron of tokens"], indirect=True
)
@pytest.mark.lengthy
def test_without_it_a_model_is_exported_for_any_batch(case):
    loaded = torch.export.load(io.BytesIO(exported(fv.remove(case.net, case.objective)))).module()
    wanted = case.tensor_and_output(case.net.module, case.removed)[1]
    assert not torch.allclose(case.call(case.net.module), wanted, atol=1e-5)
    assert torch.allclose(case.call(loaded), wanted, atol=1e-5)
    assert torch.allclose(loaded(case.net.normalize(PHOTOS[:1])), wanted[:1], atol=1e-5)


def test_a_head_of_multihead_attention():
    model = three_heads()
    nn.init.normal_(model.attention.in_proj_bias)
    edited = fv.remove(wrap(model), fv.head("attention", 1))
    model.attention.out_proj.weight.data[:, 4:8] = 0
    assert torch.allclose(edited.module(PHOTOS), model(PHOTOS), atol=1e-5)


def test_one_call_of_a_reused_module_in_a_model_that_takes_one_image_at_a_time():
    def run(self, x, kept=1):
        x = self.relu(self.b(self.relu(self.a(x)) * kept))
        return self.fc(x.reshape(1, -1))

    parts = {"a": nn.Conv2d(3, 4, 1), "b": nn.Conv2d(4, 4, 1), "fc": nn.Linear(1024, 2)}
    model = Made(run, **parts, relu=nn.ReLU())
    nn.init.ones_(model.a.bias)
    edited = fv.remove(wrap(model), fv.channel("relu@0", 2))
    kept = torch.tensor([1, 1, 0, 1]).view(4, 1, 1)
    wanted = torch.cat([run(model, x[None], kept) for x in PHOTOS])[:, 0]
    assert torch.allclose(scores(edited, fv.channel("fc", 0)), wanted, atol=1e-5)


def test_removals_add_up_and_survive_copying_and_training(small):
    first = fv.remove(small, fv.channel("conv2", 1))
    second = fv.remove(first, fv.direction("conv2", WAY) + fv.channel("conv1", 0))
    for module in (copy.deepcopy(second.module), pickle.loads(pickle.dumps(second.module))):
        found = output_of(module, "conv2", PHOTOS)
        assert max(found[:, 1].abs().max(), (found.movedim(1, -1) @ WAY).abs().max()) < 1e-5
    assert output_of(first.module, "conv1", PHOTOS)[:, 0].any()
    second.module(PHOTOS).sum().backward()
    assert (
        second.module.conv1.weight.grad[1:].any() and not second.module.conv1.weight.grad[0].any()
    )
    assert small.module.conv1.weight.grad is None


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_edited_network_draws_as_one_with_those_weights_zeroed(device, either_gpu):
    model, unit = Small(), fv.channel("fc", 0)
    with a_gpu():
        edited = fv.remove(wrap(model, device=device), fv.channel("conv1", [0, 2]))
        (got,) = fv.render(edited, unit, "fourier", steps=8)
    model.conv1.weight.data[[0, 2]], model.conv1.bias.data[[0, 2]] = 0, 0
    (wanted,) = fv.render(wrap(model), unit, "fourier", steps=8)
    assert got.activation == pytest.approx(wanted.activation, abs=slack(1e-4))
    assert (got.image - wanted.image).abs().max() < slack(0.02)


def test_an_edit_is_another_model_in_the_store_and_is_named_on_its_pages(cli, photos, tmp_path):
    keys = *SMALL, "task=exemplars", f"images={photos}", "layer=conv2", "channel=1-2"
    cli(*keys)
    cli(*keys, "remove=channel(conv2,1)")
    assert "2 done" in cli(*keys, "remove=channel(conv2, 1)").text
    found = {(x["channel"], "remove=" in x["command"]): x for x in records("outputs")}
    assert found[1, True]["activation"] == 0 != found[1, False]["activation"]
    assert found[2, True]["activation"] == found[2, False]["activation"]
    pages = [(found[1, x]["path"].parents[1] / "index.html").read_text() for x in (True, False)]
    assert ["channel(conv2, 1)" in page for page in pages] == [True, False]
