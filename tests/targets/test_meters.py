import ctypes
import os
import subprocess
import sys
import time
from functools import partialmethod
from itertools import repeat
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import edgessm
from edgessm.harness.bench import energy
from edgessm.targets import meters
from edgessm.targets.board import largest_cache_bytes, power_mode, temperature_c
from edgessm.targets.compiler import find_compiler
from edgessm.targets.meters import MeterError, NoMeterError, Trace, find_meter
from edgessm.targets.meters.sensors import (
    JetsonRails,
    Nvml,
    Rapl,
    Tegrastats,
    parse_rails,
    total_rails,
)
from tests.sensors import ina3221, plug_in_steady_jetson, write_tree


def test_a_trace_integrates_power_between_its_readings():
    times_s = np.cumsum(np.random.default_rng(0).uniform(0.002, 0.02, 1000))
    trace = Trace.of_power(times_s, 5 + np.sin(times_s))
    assert trace.watts(1, 4) == pytest.approx(5 + (np.cos(1) - np.cos(4)) / 3, rel=1e-5)


@pytest.mark.parametrize(
    ("times_s", "watts", "reason"),
    [
        ([1.5, 2, 2.5, 3], [1, 1, 1, 1], "do not span"),
        ([1, 1.5, 2, 2.5], [1, 1, 1, 1], "do not span"),
        ([1, 1.1, 2.9, 3], [1, 1, 1, 1], "no reading for 1.8 s"),
        ([1, 1.6, 2.3, 3], [0, 0, 0, 0], "no energy"),
    ],
)
def test_readings_that_say_nothing_are_not_a_figure(times_s, watts, reason):
    with pytest.raises(MeterError, match=reason):
        Trace.of_power(times_s, watts).watts(1, 3)


def test_a_slow_counter_shows_its_real_rate():
    joules = np.arange(1001)[:, None] // 10
    assert Trace.of_counters(np.arange(1001) / 100, joules).changes_per_s() == pytest.approx(10)


AGX_ORIN = {"VDD_GPU_SOC": (19000, 200), "VDD_CPU_CV": (19000, 100), "VIN_SYS_5V0": (5000, 800)}
THOR_INPUT = {"sys/bus/i2c/drivers/ina238/2-0044/hwmon/hwmon5/power1_input": 19_780_000}


@pytest.mark.parametrize(
    ("files", "watts"),
    [
        (ina3221(40, VDD_IN=(5000, 1500), VDD_CPU_GPU_CV=(5000, 700), VDD_SOC=(5000, 300)), 7.5),
        (ina3221(40, **AGX_ORIN) | ina3221(41, NC=(1, 1), VDDQ_VDD2_1V8AO=(5000, 99)), 9.7),
        (
            ina3221(40, GPU=(1000, 1000), CPU=(1000, 2000), SOC=(1000, 3000))
            | ina3221(41, CV=(1000, 0), VDDRQ=(1000, 100), SYS5V=(5000, 500)),
            8.6,
        ),
        (ina3221(40, VDD_GPU=(9, 9), VIN_SYS_5V0=(5000, 900)) | THOR_INPUT, 19.78),
    ],
    ids=["orin-nano", "agx-orin", "agx-xavier", "thor"],
)
def test_each_jetson_counts_its_power_once(files, watts, tmp_path):
    meter = JetsonRails(write_tree(tmp_path, files))
    trace = meter.record(lambda: None)
    assert trace.joules[-1] == pytest.approx(watts * np.ptp(trace.times_s))
    assert sum(meter.read()) == pytest.approx(watts)


def test_unknown_rails_are_not_added_up(tmp_path):
    with pytest.raises(MeterError, match="VDD_CPU_CV, VDD_GPU_SOC make up no known"):
        JetsonRails(write_tree(tmp_path, ina3221(40, VDD_GPU_SOC=(1, 1), VDD_CPU_CV=(1, 1))))


LINES = {
    "01-02-2025 08:00:00 RAM 100/7620MB CPU [1%@729,off] GR3D_FREQ 63%@[621] gpu@53.3C "
    "VDD_IN 12000mW/9000mW VDD_CPU_GPU_CV 4000mW/4000mW VDD_SOC 2000mW/2000mW": 12,
    "RAM 200/62817MB gpu@47.6C/47.6C VDD_GPU_SOC 5000mW/1mW/2mW VDD_CPU_CV 3000mW/1mW/2mW "
    "VIN_SYS_5V0 500mW/1mW/2mW VDDQ_VDD2_1V8AO 400mW/1mW/2mW": 8.5,
    "RAM 1/125772MB VDD_GPU 1900mW/1mW VIN_SYS_5V0 5600mW/1mW VIN 19000mW/1mW": 19,
    "RAM 408/15823MB CPU [0%@1190] GPU@28C GPU 1000/1 CPU 300/1 SOC 2500/1 CV 0/0 VDDRQ 200/1 "
    "SYS5V 2000/1": 6,
}


@pytest.mark.parametrize(("line", "watts"), LINES.items(), ids=range(len(LINES)))
def test_tegrastats_of_each_release(line, watts):
    rails = parse_rails(line)
    assert "RAM" not in rails
    assert sum(rails[name] for name in total_rails(rails)) == pytest.approx(watts)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def program(name, code):
        (tmp_path / name).write_text(f"#!{sys.executable} -S\nimport time\n{code}\n")
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return program


def test_tegrastats_is_read_until_the_work_has_ended(install):
    install("tegrastats", f"while True: print({next(iter(LINES))!r}, flush=True); time.sleep(0.01)")
    moments = []
    trace = Tegrastats().record(lambda: moments.append(time.time()))
    assert trace.times_s[0] <= moments[0] <= trace.times_s[-1]
    assert trace.joules[-1] == pytest.approx(12 * np.ptp(trace.times_s))

    install("tegrastats", "print('RAM 1/2MB')")
    with pytest.raises(MeterError, match="only for root"):
        Tegrastats()
    install("tegrastats", "")
    with pytest.raises(MeterError, match="stopped printing"):
        Tegrastats()


def test_tegrastats_is_given_the_time_that_its_sensor_averages_over(monkeypatch):
    """A board draws 5 W at rest and 8 W at work, and each event takes 1 ms."""
    watts = []  # in each millisecond so far
    clock = SimpleNamespace(time=lambda: len(watts) / 1e3)
    clock.sleep = lambda seconds: watts.extend([5.0] * round(seconds * 1e3))
    stopwatch = SimpleNamespace(load=id, time_ns=lambda: watts.extend([8.0] * 10) or range(10))

    def record(work):
        clock.sleep(1)
        work()
        clock.sleep(1)
        printed_ms = np.arange(430, len(watts), 100)
        shown = [np.mean(watts[end - 430 : end]) for end in printed_ms // 430 * 430]
        return Trace.of_power(printed_ms / 1e3, shown)

    meter = Tegrastats.__new__(Tegrastats)
    meter.rails, meter.record = ("VDD_IN",), record
    monkeypatch.setattr(energy, "time", clock)
    result = energy.measure_energy(meter, stopwatch, repeat(None), 0.25, None)
    assert result.per_event_above_idle_j.median == pytest.approx(3e-3, rel=0.01)


def powercap(package_uj, dram_uj):
    zones = {"0": ("package-0", package_uj), "0:0": ("core", package_uj // 2)}
    zones |= {"0:1": ("dram", dram_uj), "1": ("psys", 2 * package_uj)}
    return {
        f"sys/class/powercap/intel-rapl:{zone}/{file}": value
        for zone, (name, uj) in zones.items()
        for file, value in (
            ("name", name),
            ("energy_uj", uj % 10**8),
            ("max_energy_range_uj", 10**8),
        )
    }


def test_rapl_counts_through_wraps_and_leaves_out_nested_zones(tmp_path):
    meter, readings = Rapl(write_tree(tmp_path, powercap(0, 0))), []
    for second in range(12):  # 30 W and 9 W: the counters wrap at 100 J, at different times
        write_tree(tmp_path, powercap(30_000_000 * second, 9_000_000 * second + 77_000_000))
        readings.append(meter.read())
    assert meter.rails == ("package-0", "dram")
    assert meter.trace(range(12), readings).watts(0.5, 10.5) == pytest.approx(39)


def test_a_counter_that_only_root_reads_names_the_remedy(tmp_path, monkeypatch):
    meter = Rapl(write_tree(tmp_path, powercap(0, 0)))

    def refuse(path):
        raise PermissionError

    monkeypatch.setattr(Path, "read_text", refuse)
    with pytest.raises(MeterError, match=r"sudo chmod a\+r .*intel-rapl:0/energy_uj"):
        meter.read()


DRIVER = r"""
#include <string.h>
int answers_left, refusal;
static int cards[2];
static unsigned long long millijoules = 1ull << 40;
int cuInit(int flags) { return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = 7; return ordinal; }
int cuDeviceGetPCIBusId(char *id, int size, int device) {
  strncpy(id, "0000:41:00.0", size);
  return device != 7;
}
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, void **card) {
  *card = cards + !strcmp(id, "0000:41:00.0");
  return 0;
}
int nvmlDeviceGetTotalEnergyConsumption(void *card, unsigned long long *energy) {
  if (card != cards + 1) return 2;
  if (answers_left-- <= 0) return refusal;
  *energy = millijoules += 2500;
  return 0;
}
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    source = tmp_path_factory.mktemp("driver") / "driver.c"
    source.write_text(DRIVER)
    built = source.with_suffix(".so")
    subprocess.run([*find_compiler(), "-shared", "-fPIC", source, "-o", built], check=True)
    library = ctypes.CDLL(str(built))

    def answering(times, then):
        ctypes.c_int.in_dll(library, "answers_left").value = times
        ctypes.c_int.in_dll(library, "refusal").value = then
        return lambda name: library

    return answering


def test_nvml_reads_the_card_that_cuda_uses(driver):
    meter = Nvml(driver(99, then=0))
    assert meter.trace(range(5), [meter.read() for _ in range(5)]).watts(0, 4) == pytest.approx(2.5)


def test_an_nvml_that_starts_and_then_refuses(driver, tmp_path, monkeypatch):
    with pytest.raises(MeterError, match="gave error 15"):
        Nvml(driver(2, then=15)).record(lambda: None)

    monkeypatch.setattr(Nvml, "__init__", partialmethod(Nvml.__init__, driver(0, then=3)))
    plug_in_steady_jetson(tmp_path, monkeypatch)
    monkeypatch.setattr(meters, "SENSORS", (Nvml, JetsonRails))
    assert find_meter("gpu").name == "jetson"
    with pytest.raises(MeterError, match="--meter nvml: This GPU counts no energy"):
        find_meter("gpu", "nvml")


def test_a_meter_counts_only_for_the_processor_that_it_covers(tmp_path, monkeypatch):
    write_tree(tmp_path, powercap(0, 0))
    monkeypatch.setattr(Rapl, "__init__", partialmethod(Rapl.__init__, tmp_path))
    monkeypatch.setattr(meters, "SENSORS", (Rapl,))
    findings = {finding.ability: finding for finding in edgessm.doctor().findings}
    assert findings["measure energy, CPU"].detail == "rapl: package-0, dram"
    assert not findings["measure energy, GPU"].available
    with pytest.raises(NoMeterError, match="--meter-log"):
        find_meter("gpu")
    with pytest.raises(MeterError, match="does not cover the GPU"):
        find_meter("gpu", "rapl")


def test_conditions(tmp_path, install):
    assert temperature_c(tmp_path) is None
    install("nvpmodel", "print('NV Power Mode: MAXN_SUPER\\n2')")
    cpu = {"cpufreq/scaling_governor": "schedutil", "cache/index0/size": "64K"}
    cpu |= {f"cpufreq/scaling_{end}_freq": 1728000 for end in ("min", "max")}
    cpu |= {"cache/index3/size": "2048K"}
    write_tree(tmp_path / "sys/devices/system/cpu/cpu0", cpu)
    write_tree(tmp_path / "sys/class/thermal", {"thermal_zone0/temp": -256000})
    assert temperature_c(tmp_path) is None
    write_tree(tmp_path / "sys/class/thermal", {"thermal_zone1/temp": 47500})
    assert temperature_c(tmp_path) == 47.5
    assert power_mode(tmp_path) == "MAXN_SUPER, governor schedutil, clock pinned at 1728 MHz"
    assert largest_cache_bytes(tmp_path) == 2 << 20
