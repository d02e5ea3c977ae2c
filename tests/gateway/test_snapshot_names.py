"""E2B's snapshot names, as aenv stores them."""

from hypothesis import example, given
from hypothesis import strategies as st

from aenv_broker.models import SnapshotInfo
from aenv_gateway.control.sources import public_name, stored_name
from aenv_tasks.catalog import SnapshotRequest

WORD = "(snap-|e2b[.]|a)[st_.-]{0,4}"


@given(st.from_regex(f"{WORD}(/{WORD})?(:{WORD}|:default)?", fullmatch=True))
@example("a_s/a_t:a__")
def test_every_name_can_be_stored_and_read_back(name):
    stored = SnapshotRequest(sandbox="sb-0", name=stored_name(name)).name
    expected = name if ":" in name else f"{name}:default"
    assert public_name(SnapshotInfo.model_construct(id="snap-0", name=stored)) == expected
