"""The NVML source through the real pynvml, over a stand-in for the driver's library."""

import pynvml as nvml
import pytest

from gputrim.common.errors import GputrimError
from gputrim.common.measure.nvml import NvmlSource
from gputrim.common.measure.source import within_range
from support.fake_nvml import MIB, NEWER, RATED_MW, FakeCard, FakeLibrary


@pytest.fixture
def source_of(monkeypatch):
    def make(*cards, xids=(), lacking=()):
        library = FakeLibrary(cards, lacking)
        library.install(monkeypatch)
        source = NvmlSource()
        source.read()  # counters need a first sample
        library.xids += xids
        return source

    return make


def test_busy_covers_the_interval_and_not_only_its_last_moment(source_of):
    (card,) = source_of(FakeCard("GPU-a", minor=3, percents=(100, 100, 0, 0))).read().cards
    assert (card.reading.busy, card.reading.power_w, card.minor) == (0.5, 250, 3)


def test_what_a_card_lacks_is_missing_and_no_fault(source_of):
    readings = source_of(FakeCard("GPU-a")).read()
    reading = readings.cards[0].reading
    assert (reading.sm_activity, reading.energy_j, reading.nvlink_mib_s) == (None, None, None)
    assert readings.faults == 0


def test_sharers_get_their_own_figures(source_of):
    card = FakeCard("GPU-a", percents=(80,), processes={11: (600 * MIB, 80), 12: (MIB + 1, 0)})
    processes = source_of(card).read().cards[0].reading.processes
    assert [(p.pid, p.memory_mib, p.busy) for p in processes] == [(11, 600, 0.8), (12, 2, 0)]


@pytest.mark.parametrize("stray", [{}, {0: 0, 3141592: 90}], ids=["no samples", "rubbish"])
def test_a_busy_card_that_names_no_busy_process_says_nothing_of_each(source_of, stray):
    processes = {11: (MIB, 0), 12: (MIB, 0)}
    card = FakeCard("GPU-a", percents=(80,), processes=processes, stray_samples=stray)
    assert {p.busy for p in source_of(card).read().cards[0].reading.processes} == {None}


def test_a_process_that_draws_is_listed_once(source_of):
    both = {11: (600 * MIB, 10)}
    source = source_of(FakeCard("GPU-a", processes=both, drawing=both | {12: (300 * MIB, 70)}))
    (card,) = source.read().cards
    found = [(p.pid, p.memory_mib, p.busy) for p in card.reading.processes]
    assert (found, card.drawing_pids) == ([(11, 600, 0.1), (12, 300, 0.7)], {12})


def test_a_process_whose_memory_is_not_available_has_none(source_of):
    (reading,) = source_of(FakeCard("GPU-a", processes={11: (2**64 - 1, 0)})).read_memory()
    assert [(p.pid, p.memory_mib) for p in reading.processes] == [(11, None)]


def test_a_garbled_list_of_processes_is_no_list(source_of):
    card = FakeCard("GPU-a", processes={11: (MIB, 0), 0: (12, 0)})
    assert source_of(card).read().cards[0].reading.processes is None


def test_an_old_driver_gives_the_whole_cards_figures(source_of):
    thermal = nvml.nvmlClocksEventReasonSwThermalSlowdown
    card = FakeCard("GPU-a", percents=(80,), processes={11: (600 * MIB, 80)}, throttle=thermal)
    readings = source_of(card, lacking=NEWER).read()
    reading = readings.cards[0].reading
    assert (reading.busy, reading.memory_mib, reading.processes) == (0.8, 1080, None)
    assert (reading.throttle_reasons, readings.faults) == (("thermal",), 0)


def test_hopper_counters(source_of):
    gpm = {
        nvml.NVML_GPM_METRIC_GRAPHICS_UTIL: 0,  # stuck, on a busy card
        nvml.NVML_GPM_METRIC_SM_UTIL: 60,
        nvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL: float("nan"),
        nvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC: 100,
        nvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC: 20,
    }
    reading = source_of(FakeCard("GPU-a", percents=(100,), gpm=gpm)).read().cards[0].reading
    assert (reading.busy, reading.sm_activity, reading.pcie_mib_s) == (1, 0.6, 120)
    assert reading.tensor_activity is None


@pytest.mark.parametrize(("gpm", "busy"), [(None, None), ({1: 40}, 0.4)], ids=["Ampere", "Hopper"])
def test_mig_instances_are_devices_of_their_own(source_of, gpm, busy):
    slices = [FakeCard(f"MIG-{n}", processes={n: (n * MIB, 0)}, gpm=gpm) for n in (1, 2)]
    source = source_of(FakeCard("GPU-a", instances=slices, gpm=gpm), FakeCard("GPU-b", minor=1))
    readings = [card.reading for card in source.read().cards]
    assert [(r.uuid, r.gpu_index, r.memory_mib, r.busy) for r in readings] == [
        ("MIG-1", 0, 1, busy),
        ("MIG-2", 1, 2, busy),
        ("GPU-b", 2, 0, 0),
    ]


def test_a_lost_card_and_an_impossible_value_cost_only_themselves(source_of):
    lost, odd = FakeCard("GPU-a"), FakeCard("GPU-b", percents=(70,), power_mw=2**32 - 1)
    source = source_of(lost, odd)
    lost.lost = True
    readings = source.read()
    (gone, _), (kept, dropped) = (within_range(card.reading) for card in readings.cards)
    assert (gone.busy, gone.memory_mib, gone.processes) == (None, None, None)
    assert (kept.busy, kept.power_w, dropped) == (0.7, None, 1)
    assert readings.faults > 0


@pytest.mark.parametrize(
    ("bits", "limit_mw", "reasons"),
    [
        (nvml.nvmlClocksEventReasonGpuIdle, RATED_MW, ()),
        (nvml.nvmlClocksEventReasonSwThermalSlowdown, RATED_MW, ("thermal",)),
        pytest.param(nvml.nvmlClocksEventReasonSwPowerCap, RATED_MW, (), id="at its rated power"),
        (nvml.nvmlClocksEventReasonSwPowerCap, 300_000, ("power cap",)),
    ],
)
def test_only_what_holds_a_card_below_its_rating_is_throttling(source_of, bits, limit_mw, reasons):
    (card,) = source_of(FakeCard("GPU-a", throttle=bits, limit_mw=limit_mw)).read().cards
    assert card.reading.throttle_reasons == reasons


def test_the_xid_of_a_card_that_fell_off_the_bus_is_kept(source_of):
    first, second = FakeCard("GPU-a"), FakeCard("GPU-b")
    source = source_of(first, second, xids=[(second, 79, None)])
    second.lost = True
    assert [card.reading.xid_errors for card in source.read().cards] == [(), (79,)]


def test_an_xid_in_one_mig_instance_is_not_its_neighbours(source_of):
    card = FakeCard("GPU-a", instances=[FakeCard("MIG-1"), FakeCard("MIG-2")])
    source = source_of(card, xids=[(card, 31, card.instances[1]), (card, 48, None)])
    assert [card.reading.xid_errors for card in source.read().cards] == [(48,), (31, 48)]


def test_a_lasting_fault_is_logged_once(source_of, caplog):
    source = source_of(card := FakeCard("GPU-a"))
    card.lost = True
    assert all(source.read().faults for _ in range(3))
    assert caplog.text.count("nvmlDeviceGetPowerUsage failed: GPU is lost") == 1


def test_no_driver_is_a_clear_error(monkeypatch):
    def refuse():
        raise nvml.NVMLError(nvml.NVML_ERROR_DRIVER_NOT_LOADED)

    monkeypatch.setattr(nvml, "nvmlInit", refuse)
    with pytest.raises(GputrimError, match="Driver Not Loaded"):
        NvmlSource()
