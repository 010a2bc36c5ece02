"""Trees like those of sysfs, for sensors that this machine need not have."""

from functools import partialmethod

from edgessm.targets import meters
from edgessm.targets.meters.sensors import JetsonRails


def write_tree(root, files):
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{value}\n")
    return root


def ina3221(address, **rails):
    """Each rail is (mV, mA). The chip's other channels hold shunt voltages and their sum."""
    chip = f"sys/bus/i2c/drivers/ina3221/1-00{address}/hwmon/hwmon{address % 7}"
    files = {"update_interval": 1, "in7_label": "sum of shunt voltages", "in7_input": 9999}
    for channel, (label, (mv, ma)) in enumerate(rails.items(), 1):
        files |= {f"in{channel}_label": label, f"in{channel}_input": mv, f"curr{channel}_input": ma}
    return {f"{chip}/{name}": value for name, value in files.items()}


def plug_in_steady_jetson(root, monkeypatch):
    """One that draws 6 W, whatever it does."""
    write_tree(root, ina3221(40, VDD_IN=(5000, 1200)))
    monkeypatch.setattr(JetsonRails, "__init__", partialmethod(JetsonRails.__init__, root))
    monkeypatch.setattr(meters, "SENSORS", (JetsonRails,))
