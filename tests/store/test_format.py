"""What a release stored must read the same in every later one.

Records leave out fields that are at their default, so a changed default changes stored data.
To record a new field or value, run: python tests/store/test_format.py
"""

import json
from pathlib import Path

from pydantic import TypeAdapter

from gputrim.common.decide.idle import Keep
from gputrim.common.decide.ledger import Books
from gputrim.common.measure.meter import Meter
from gputrim.common.records.decisions import Decision, Outcome
from gputrim.common.records.forecasts import Forecast
from gputrim.common.records.runs import Run, Timeline
from gputrim.common.records.samples import NodeSample
from gputrim.common.service.features.idle import _Saved

RECORDED = Path(__file__).with_name("stored_fields.txt")
STORED = Run | Timeline | Decision | Outcome | Forecast | Meter | Books | Keep | _Saved | NodeSample


def fields():
    for name, kind in TypeAdapter(STORED).json_schema()["$defs"].items():
        yield from (f"{name} has {value}" for value in kind.get("enum", ()))
        if "prefixItems" in kind:
            yield f"{name} is {[item['title'] for item in kind['prefixItems']]} required"
        for field, about in kind.get("properties", {}).items():
            required = field in kind.get("required", ())
            yield f"{name}.{field} {'required' if required else json.dumps(about.get('default'))}"


def test_no_stored_field_is_renamed_or_has_a_new_default():
    assert set(RECORDED.read_text().splitlines()) - set(fields()) == set()


def test_every_stored_field_is_recorded():
    """A new one needs a default, or older records will not open."""
    assert set(fields()) - set(RECORDED.read_text().splitlines()) == set()


if __name__ == "__main__":
    known = RECORDED.read_text().splitlines()
    RECORDED.write_text("".join(f"{line}\n" for line in sorted({*known, *fields()})))
