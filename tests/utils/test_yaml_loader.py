import pytest

from reid.errors import UserError
from reid.utils.yaml_loader import format_yaml, parse_yaml
from tests.helpers import run_cli


def create_nested_aliases(level_count, indent=""):
    lines = [f"{indent}a0: &a0 [x, x, x, x, x, x, x, x, x]"]
    lines += [f"{indent}a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]" for level in range(1, level_count)]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (create_nested_aliases(12), "with its aliases expanded"),
        ("a: " + "[" * 5000 + "]" * 5000, "more than 32 levels"),
        ("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000)), "more than 32 levels"),
        ("a: &a [*a]", "a value that contains it"),
        ("[a, b]: 1", "a key must be a single value"),
        ("a: !!int many", "explicit tag"),
        ("a: !!bool maybe", "explicit tag"),
        ("a: !!binary aGk=", "could not determine a constructor"),
    ],
    ids=lambda value: value[:30],
)
def test_parse_yaml_rejects_input_over_limits(text, expected_message):
    with pytest.raises(UserError, match=expected_message):
        parse_yaml(text, "file")


def test_parse_yaml_expands_aliases_and_merge_keys():
    text = "base: &base {lr: 1e-3, epochs: 2}\nlong: &long {<<: *base, epochs: 3}\ncopy: {<<: *long}"
    assert parse_yaml(text, "file")["copy"] == {"lr": 0.001, "epochs": 3}


def test_format_yaml_round_trips_through_parse_yaml():
    content = {"strings": ["1e3", "007", "no", "", "null", "fog:3", "é: #"], "others": [1e-5, 1e22, 7, True, None]}
    assert parse_yaml(format_yaml(content), "file") == content


@pytest.mark.parametrize("level_count", [5, 9])
def test_sweep_error_stays_short_for_nested_aliases(tmp_path, level_count):
    (tmp_path / "study.yaml").write_text("name:\n" + create_nested_aliases(level_count, "  "))
    assert len(run_cli("sweep", "study.yaml").user_error) < 1000
