"""The Python keywords and the reference say what schema/options.inc does."""

import json
import re
from pathlib import Path

import pytest

import gradwire
from gradwire import _core

ROOT = Path(__file__).parents[2]
ROW = re.compile(r"^GRADWIRE_OPTION\((\w+),\s+\S+,\s+(\S+),\s+(\w+),\s+([\w |]+),", re.MULTILINE)
TABLE = (ROOT / "schema/options.inc").read_text()
ROWS = {name: columns for name, *columns in ROW.findall(TABLE)}
REFERENCE, FEDERATED = (ROOT / "docs/reference/options.md").read_text().split("## Federated jobs")


def names_in(text):
    return re.findall(r"`(\w+)[`=]", text)


def documented_defaults():
    """For each option in the reference's tables, its default in each column that gives one."""
    found = {}
    for line in re.findall(r"^\| (`.*) \|$", REFERENCE, re.MULTILINE):
        first, *cells, _meaning = line.split(" | ")
        names = names_in(first)
        for i, name in enumerate(names):
            shared = len(names) == 1 or ", " not in cells[0]
            found[name] = [cell if shared else cell.split(", ")[i] for cell in cells]
    return found


def test_the_keywords_are_the_rows_and_the_knobs():
    assert len(ROWS) == TABLE.count("\nGRADWIRE_OPTION(")
    assert set(gradwire.Options.__annotations__) == {*ROWS, *_core.knob_names()}
    assert all(getattr(_core.Options, name).__doc__ for name in ROWS)


def test_the_reference_has_the_rows_and_no_others():
    codecs = (ROOT / "docs/reference/codecs.md").read_text()
    for name, (_, holder, _) in ROWS.items():
        assert name in names_in(codecs if holder == "kCodec" else REFERENCE)
    assert set(documented_defaults()) <= set(ROWS)


def test_the_reference_gives_the_constant_defaults():
    for name, cells in documented_defaults().items():
        if ROWS[name][0] == "{}" or name == "outer_lr":  # That one grows with the workers.
            continue
        for cell in cells:
            assert json.loads(cell.split()[0].strip("`")) == json.loads(ROWS[name][0]), name


def test_the_reference_lists_what_federated_hosts_refuse():
    refused = {name for name, (_, _, applies) in ROWS.items() if "kTrainers" in applies}
    assert set(names_in(re.search(r"[^.]* are refused", FEDERATED)[0])) == refused


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if row[0] != "{}"])
def test_a_field_starts_unset_or_at_its_default(name):
    optional = f"({name}, std::optional" in TABLE
    assert getattr(_core.Options(), name) == (None if optional else json.loads(ROWS[name][0]))
