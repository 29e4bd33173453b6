"""What the user types is what featviz gets, after Hydra has parsed it."""

import shlex

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from featviz import FeatvizError, methods
from featviz.cli.arguments import rewrite, spelled
from featviz.formats import shell
from tests.conftest import SMALL, records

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


ANY_TEXT = st.lists(
    st.sampled_from([*AWKWARD, "${seed}", "null", "мягкий", "!", "`"]), min_size=1, max_size=6
).map("".join)
SETTINGS = st.one_of(
    st.tuples(
        st.sampled_from(["name", "text", "out", "labels", "method.name", "model_args.a"]), ANY_TEXT
    ),
    st.tuples(
        st.sampled_from(["labels", "weights_skip", "model_args.a"]),
        st.lists(ANY_TEXT, min_size=1, max_size=3),
    ),
)


@settings(max_examples=400)
@given(SETTINGS)
@example(("labels", ['12" pizza', "Ann's"]))
@example(("method.name", "soft (v2)"))
def test_a_stored_command_gives_its_settings_back(setting):
    key, value = setting
    *_, word = shlex.split(shell.command([f"{key}={spelled(key, value)}"]))
    assert received(word) == value


@pytest.mark.parametrize("name", ["Ann's", "soft (v2)", "мягкий"])
def test_the_command_of_a_named_method_makes_the_same_run(cli, name):
    cli(
        *SMALL,
        'labels=[12" pizza,b,c,d,e]',
        f"method.name={name}",
        "method.tv=0.2",
        "steps=2",
        "channel=0",
    )
    (record,) = records("outputs")
    assert record["label"] == '12" pizza'
    words = [SMALL[0] if x.startswith("model=") else x for x in shlex.split(record["command"])[3:]]
    assert "skipped 1" in cli(*words).text
    assert records("outputs") == [record]


def test_endless_nesting_is_refused(cli, tmp_path):
    assert "32 levels" in cli(*SMALL, "model_args.a=" + "[" * 5000 + "]" * 5000, ok=False).text
    (tmp_path / "method").mkdir()
    (tmp_path / "method/loop.yaml").write_text("defaults: [other]")
    (tmp_path / "method/other.yaml").write_text("defaults: [loop]")
    assert "includes itself" in cli(*SMALL, "--config-dir", ".", "method=loop", ok=False).text
    with pytest.raises(FeatvizError, match="include itself"):
        methods.load(tmp_path / "method/loop.yaml")
