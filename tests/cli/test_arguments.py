"""What the user types is what featviz gets, after Hydra has parsed it."""

from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import assume, given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from featviz.cli.arguments import rewrite

AWKWARD = [*"ab01._-=:/\\ é猫*?#@$%'\"{}()[],", "${", "${x}", "true", "1e3"]
TEXT = st.lists(st.sampled_from(AWKWARD), min_size=1, max_size=8).map("".join)
NAME = st.text("ab01._-:@é猫 ", min_size=1, max_size=6).map(str.strip).filter(bool)


def received(*arguments):
    overrides = [x for x in rewrite(arguments) if not x.startswith("-")]
    (override,) = OverridesParser.create().parse_overrides(overrides)
    values = list(override.sweep_iterator()) if override.is_sweep_override() else None
    plain = [getattr(x, "text", x) for x in values] if values else override.value()
    return OmegaConf.to_container(OmegaConf.create({"x": plain}), resolve=True)["x"]


@given(st.sampled_from(["weights", "images", "out", "objective", "channel"]), TEXT)
def test_a_path_or_a_label_arrives_as_typed(key, text):
    assume(not (len(text) > 1 and text[0] == text[-1] and text[0] in "'\""))
    assert received(f"{key}={text}") == text


@given(st.sampled_from(["layer", "labels"]), st.lists(NAME, min_size=1, max_size=4))
def test_a_list_of_names_arrives_as_typed(key, names):
    assert received(f"{key}=[{','.join(names)}]") == names


@given(st.lists(NAME, min_size=2, max_size=4))
def test_a_sweep_over_paths_has_one_job_for_each(paths):
    assert received("-m", f"weights={','.join(paths)}") == paths
