"""What is stored stays readable while the classes change."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from tinsmith.store.codec import Codec, StoredRecord
from tinsmith.store.errors import UnknownFormatError
from tinsmith.store.formats import RecordFormat


@dataclass
class Timer:
    minutes: int
    label: str = ""


@dataclass
class Shelf:
    items: list


FIRST = Codec([RecordFormat("Timer", Timer, ["minutes", "label"]), RecordFormat("Shelf", Shelf, ["items"])])


def test_a_class_that_is_renamed_and_gains_a_field_is_stored_as_before():
    @dataclass
    class Alarm:
        duration: int
        label: str = ""
        sounds: list = field(default_factory=list)

    later = Codec([RecordFormat("Timer", Alarm, ["minutes", "label"], renamed={"minutes": "duration"})])
    assert later.encode(Alarm(3, "tea")) == FIRST.encode(Timer(3, "tea"))
    assert later.decode(FIRST.encode(Timer(3, "tea"))) == Alarm(3, "tea")
    for sounds in (["bell"], np.zeros(2)):
        with pytest.raises(TypeError, match="does not store sounds"):
            later.encode(Alarm(3, "tea", sounds))


def test_a_format_that_does_not_fit_its_class_is_refused_at_once():
    with pytest.raises(TypeError, match="no field hours"):
        RecordFormat("Timer", Timer, ["minutes", "hours"])
    with pytest.raises(TypeError, match="minutes, so that field needs a default"):
        RecordFormat("Timer", Timer, ["label"])
    with pytest.raises(TypeError, match="taken"):
        Codec([RecordFormat("Shelf", Timer, ["minutes"]), Shelf])


def test_a_field_that_joins_the_format_has_its_default_in_old_entries_and_is_refused_by_old_code():
    older = Codec([RecordFormat("Timer", Timer, ["minutes"])])
    assert FIRST.decode(older.encode(Timer(3))) == Timer(3, "")
    with pytest.raises(UnknownFormatError, match="Timer has the unknown field 'label'"):
        older.decode(FIRST.encode(Timer(3)))


@dataclass
class Countdown:
    seconds: int


def count_in_seconds(record):
    if record.tag != "Timer":
        return record
    return StoredRecord("Countdown", {"seconds": 60 * record.fields["minutes"]})


def add_a_second(record):
    if record.tag != "Countdown":
        return record
    return StoredRecord("Countdown", {"seconds": record.fields["seconds"] + 1})


def test_an_entry_goes_through_exactly_the_upgrade_steps_after_its_version():
    second = Codec([Countdown, Shelf], [count_in_seconds])
    third = Codec([Countdown, Shelf], [count_in_seconds, add_a_second])
    nested = FIRST.encode(Shelf([{"a": (Timer(2),)}, "text"]))
    assert second.decode(nested) == Shelf([{"a": (Countdown(120),)}, "text"])
    assert third.decode(nested) == Shelf([{"a": (Countdown(121),)}, "text"])
    assert third.decode(second.encode(Countdown(5))) == Countdown(6)
    assert third.decode(third.encode(Countdown(5))) == Countdown(5)
    with pytest.raises(UnknownFormatError, match="version 3, and this Tinsmith reads up to 2"):
        second.decode(third.encode(Countdown(5)))
