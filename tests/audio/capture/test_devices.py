"""Device selection and identification, with fake device lists of macOS, Windows and Linux."""

from types import SimpleNamespace

import pytest

from streamer.audio.capture import devices
from streamer.audio.capture.devices import PLAYBACK, Device, find_same_device
from streamer.audio.capture.room_config import (
    RoomEntry,
    add_call_input,
    filter_physical_devices,
    find_candidate_inputs,
    parse_speaker_options,
)
from streamer.core.errors import StreamerError


@pytest.fixture
def list_devices(monkeypatch):
    def list_devices(hosts, sources=()):
        entries = [
            {"name": name, "hostapi": host, "max_input_channels": 2, "default_samplerate": 48e3}
            for host, names in enumerate(hosts.values())
            for name in names
        ]
        fake_portaudio = SimpleNamespace(
            query_hostapis=lambda: [{"name": name} for name in hosts],
            query_devices=lambda: entries,
            default=SimpleNamespace(device=[0, 0]),
        )
        monkeypatch.setattr(devices, "import_portaudio", lambda: fake_portaudio)
        monkeypatch.setattr(devices, "list_server_sources", lambda: sources)
        return devices.list_input_devices()

    return list_devices


@pytest.fixture
def list_mac_devices(list_devices):
    return lambda *names: list_devices({"Core Audio": names})


@pytest.mark.parametrize("is_first_open", [True, False])
def test_unplugged_headset_is_not_replaced_by_identical_device(list_mac_devices, is_first_open):
    for target in list_mac_devices("Headset", "Headset"):
        assert find_same_device(target, list_mac_devices("Headset"), is_first_open) is None


def test_identical_devices_are_opened_by_number_only_while_numbers_are_unchanged(list_mac_devices):
    connected = list_mac_devices("Webcam", "Headset", "Headset")
    assert [find_same_device(device, connected, True) for device in connected] == connected
    assert find_same_device(connected[1], list_mac_devices("Headset", "Headset"), True) is None
    assert find_same_device(connected[1], connected, False) is None


def test_unique_headset_is_found_after_renumbering(list_mac_devices):
    assert (
        find_same_device(
            list_mac_devices("Webcam", "Headset")[1], list_mac_devices("Headset"), False
        ).number
        == 0
    )


def test_identical_card_is_found_when_alsa_omits_the_busy_one(list_devices):
    second = list_devices({"ALSA": ["Headset (hw:90,0)", "Headset (hw:91,0)"]})[1]
    assert (
        find_same_device(second, list_devices({"ALSA": ["Headset (hw:91,0)"]}), True).name
        == second.name
    )
    assert find_same_device(second, list_devices({"ALSA": ["Headset (hw:90,0)"]}), True) is None


def test_room_with_identical_devices_is_rejected_when_one_is_missing(list_mac_devices):
    room = [RoomEntry("Ana", "Headset"), RoomEntry("Ben", "Headset")]
    assert len(find_candidate_inputs(room[0], room, list_mac_devices("Headset", "Headset"))) == 2
    with pytest.raises(StreamerError, match="plug them all in"):
        find_candidate_inputs(room[0], room, list_mac_devices("Headset"))


def list_windows_devices(list_devices, *names, mapper="Microsoft Sound Mapper - Input"):
    """MME truncates names at 31 characters, and WDM-KS lists each of a device's pins."""
    return list_devices(
        {
            "MME": [mapper, *(name[:31] for name in names)],
            "Windows DirectSound": ["Primary Sound Capture Driver", *names],
            "Windows WASAPI": names,
            "Windows WDM-KS": [f"{pin} {name}" for name in names for pin in (1, 2)],
        }
    )


def test_device_listed_by_every_host_api_is_unambiguous(list_devices):
    connected = list_windows_devices(
        list_devices, "Microphone (Scarlett 2i2 USB)", "Microphone (Webcam)"
    )
    inputs = parse_speaker_options(
        ["ana=Scarlett:1", "ben=Microphone (Scarlett 2i2 USB):2"], connected
    )
    assert [item[1:] for item in inputs] == [(connected[1], 1), (connected[1], 2)]


def test_two_devices_are_ambiguous_even_if_one_host_api_truncates_a_name(list_devices):
    connected = list_windows_devices(
        list_devices, "Line (Scarlett 2i2)", "Analogue 1 + 2 (Focusrite USB Scarlett 4i4)"
    )
    with pytest.raises(StreamerError, match="could be device 4, 5;"):
        parse_speaker_options(["ana=Scarlett:1"], connected)


@pytest.mark.parametrize(
    "mapper", ["Microsoft Sound Mapper", "Mappeur de sons Microsoft", "映射器"]
)
def test_sound_mapper_is_excluded_in_any_language(list_devices, mapper):
    connected = list_windows_devices(
        list_devices, "Microphone (Webcam)", mapper=f"{mapper} - Input"
    )
    assert filter_physical_devices(connected) == [connected[1]]


def test_replugged_headset_is_identified_by_its_port():
    def create_headset(card, port):
        return Device(card, f"USB Headset: Audio (hw:{card},0)", "ALSA", 1, 48_000, port)

    target, other = create_headset(1, "1-1:1.0/0"), create_headset(1, "1-2:1.0/0")
    assert find_same_device(target, [other, create_headset(2, target.port)], False).number == 2
    assert find_same_device(target, [other], False) is None
    portless = [create_headset(1, None), create_headset(2, None)]
    assert find_same_device(portless[0], portless, False) is None


def list_linux_devices(list_devices, *names):
    sources = [
        SimpleNamespace(name=name, description=text, channel_count=2, monitor_of_sink_name=sink)
        for name, text, sink in [
            ("alsa_output.usb.monitor", "Monitor of Scarlett 2i2", "alsa_output.usb"),
            ("alsa_input.usb", "Scarlett 2i2", None),
            ("bluez_output.1.monitor", "Monitor of Earbuds", "bluez_output.1"),
            ("bluez_input.1", "Earbuds", None),
        ]
    ]
    return list_devices({"ALSA": names}, sources)


def test_query_prefers_card_then_server_source_then_monitor(list_devices):
    connected = list_linux_devices(list_devices, "Scarlett 2i2 USB (hw:90,0)", "default")
    queries = ["Scarlett 2i2", "earbuds", "Monitor of Ear", "alsa_input.usb", "2"]
    inputs = parse_speaker_options([f"{query}={query}" for query in queries], connected)
    assert [item.device.number for item in inputs] == [0, 5, 4, 3, 2]


def test_filter_physical_devices_returns_each_microphone_once_and_no_monitor(list_devices):
    def list_physical_names(*names):
        return [
            device.name
            for device in filter_physical_devices(list_linux_devices(list_devices, *names))
        ]

    assert list_physical_names("Scarlett (hw:90,0)", "default") == ["Scarlett (hw:90,0)", "Earbuds"]
    assert list_physical_names("pulse", "default") == ["Scarlett 2i2", "Earbuds"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], {"me": 0, "call": PLAYBACK.number}),
        (["room=default"], {"room": 0, "call": PLAYBACK.number}),
        (["call=Monitor of Earbuds"], {"me": 0, "call": 3}),
    ],
)
def test_add_call_input_assigns_both_ends(list_devices, options, expected):
    connected = list_linux_devices(list_devices, "default")
    inputs = add_call_input(parse_speaker_options(options, connected), connected)
    assert {item.name: item.device.number for item in inputs} == expected


@pytest.mark.parametrize(
    ("platform", "remedy"), [("darwin", "BlackHole"), ("list_linux_devices", "PipeWire")]
)
def test_missing_loopback_device_error_names_the_remedy(
    list_mac_devices, monkeypatch, platform, remedy
):
    monkeypatch.setattr("sys.platform", platform)
    connected = list_mac_devices("Microphone")
    with pytest.raises(StreamerError, match=remedy):
        add_call_input(parse_speaker_options([], connected), connected)
