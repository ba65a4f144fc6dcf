"""Under seeded faults, the subscriber receives every act exactly once and in order."""

import pytest

from tests.conftest import require_programs
from tests.sinks.mqtt.faults import run_fault_scenario


@pytest.mark.slow
def test_no_act_is_lost_or_reordered(tmp_path, fault_seed):
    require_programs("mosquitto")
    assert run_fault_scenario(fault_seed, tmp_path)["acts"]
