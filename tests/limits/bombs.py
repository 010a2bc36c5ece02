"""Small files that describe far more than they hold, and the words of each one's refusal."""

import gzip
import io
import json
import pickle
import struct
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import torch

from edgessm.models import saved
from tests.engines import point_process

MIB = 2**20
EXPANDS = "expands to more than 200 times"


def written(save, *arguments, **named):
    save(stream := io.BytesIO(), *arguments, **named)
    return stream.getvalue()


def zipped(members, packing=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", packing) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


def npy(shape, kind="<f4", content=b""):
    header = {"descr": kind, "fortran_order": False, "shape": shape}
    return written(np.lib.format.write_array_header_1_0, header) + content


def parquet(**columns):
    return written(pl.select(**columns).write_parquet)


def checkpoint(payload, **options):
    return written(lambda stream: torch.save(payload, stream, **options))


def around(pickled):
    return zipped({"a/data.pkl": b"\x80\x02" + pickled + b".", "a/version": "3"})


def saved_model(family="mhp", **settings):
    model = point_process(family)
    spec = model.spec.model_dump(mode="json")
    spec["settings"] |= settings
    return checkpoint({"edgessm_format": saved.FORMAT, "spec": spec, "weights": model.state_dict()})


def doubling(line):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {line(n)}\n" for n in range(40))


def filled_from_the_top():
    """Each list is still empty when its parent refers to it."""
    lists = b"".join(b"]q%c" % n for n in range(41))
    return lists + b"".join(b"h%c(h%ch%ce" % (n, n + 1, n + 1) for n in range(40))


class Call:
    """Is pickled as a call."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


TUPLE_AS_KEY = b"})" + b"q\x00h\x00\x86" * 60 + b"K\x01s"  # hashing it would take 2**60 steps
DEEP_KEY = b"})" + b"\x85" * 500_000 + b"K\x01s"  # hashing it would overflow the C stack
ENCODE = b"c_codecs\nencode\nq\x00X" + struct.pack("<I", MIB) + b"a" * MIB + b"q\x01"
ENCODED_AGAIN = ENCODE + b"](" + b"h\x00h\x01\x85R" * 10_000 + b"e"
MERGES = doubling(lambda n: f"{{<<: [*a{n}, *a{n}]}}")


def event_files():
    return {
        "zeros.csv.gz": (gzip.compress(b"0\n" * 2 * MIB) * 2500, EXPANDS),
        "line.csv": ("time\n" + "," * 17 * MIB, "line 2 is over 16 MiB"),
        "fields.csv": ("time\n" + "," * 4 * MIB + "1", "fields, but the header has 1"),
        "columns.csv": ("time" + "," * 100_000 + "\n1\n", "the limit is 65,536"),
        "ragged.csv": ("time" + "," * 60_000 + "\n1" * 1000, EXPANDS),
        "keys.json": (json.dumps(dict.fromkeys(range(100_000), 1)), "the limit is 65,536"),
        "deep.json": ('{"a":' * MIB, "recursion"),
        "claims.npy": (npy((10**12,)), "cannot be read"),
        "hollow.npy": (npy((10**12,), "<U0"), "cannot be read|" + EXPANDS),
        "wide.npy": (npy((1, MIB), "|u1", bytes(MIB)), "the limit is 65,536"),
        "zeros.npz": (zipped({"time.npy": npy((17 * MIB,), content=bytes(68 * MIB))}), EXPANDS),
        "bzip2.npz": (zipped({"time.npy": npy((0,))}, zipfile.ZIP_BZIP2), "archive"),
        "labels.npz": (written(np.savez, time=np.ones((1, 50_000)), label=["a" * 50_000]), EXPANDS),
        "list.parquet": (parquet(x=pl.zeros(65 * MIB, pl.UInt8).implode()), EXPANDS),
        "cell.parquet": (parquet(type=pl.Series(["a" * 65 * MIB])), EXPANDS),
        "repeats.parquet": (
            parquet(type=pl.repeat("a" * 50_000, 100_000, dtype=pl.Categorical)),
            EXPANDS,
        ),
        "prefixes.parquet": ((Path(__file__).parent / "prefixes.parquet").read_bytes(), EXPANDS),
        "key.pkl": (TUPLE_AS_KEY + b".", EXPANDS),
        "deep.pkl": (DEEP_KEY + b".", "nested more than 100"),
        "calls.pkl": (ENCODED_AGAIN + b".", EXPANDS),
        "lists.pkl": (filled_from_the_top() + b".", "contains itself"),
        "merges.yaml": (MERGES, "aliases expand"),
        "deep.yaml": ("[" * 500_000, "nested more than 100"),
    }


def checkpoints():
    one, copy = torch.ones(1), torch._utils._rebuild_device_tensor_from_cpu_tensor
    tensor = {"dtype": "F32", "shape": [10**12], "data_offsets": [0, 4 * 10**12]}
    header = json.dumps({"w": tensor}).encode()
    return {
        "zeros.pt": (zipped({"a/data.pkl": b"}.", "a/data/0": bytes(68 * MIB)}), EXPANDS),
        "strides.pt": (checkpoint({"state_dict": {"w": one.expand(10**6, 10**6)}}), EXPANDS),
        "copy.pt": (
            checkpoint({"w": Call(copy, one.expand(10**9), torch.int32, "cpu", False)}),
            EXPANDS,
        ),
        "loop.pt": (checkpoint({"w": Call(set, one.expand(5 * 10**6))}), EXPANDS),
        "hollow.pt": (checkpoint({"w": Call(torch.Size, torch.ones(10**9, 0))}), EXPANDS),
        "fresh.pt": (checkpoint({"w": Call(set, Call(torch.Tensor, 10**9))}), EXPANDS),
        "claims.safetensors": (struct.pack("<Q", len(header)) + header, "damaged"),
        "key.pt": (around(TUPLE_AS_KEY), EXPANDS),
        "legacy.pt": (pickle.dumps(1, 2) + b"\x80\x02" + DEEP_KEY + b".", "nested more than 100"),
        "calls.pt": (around(ENCODED_AGAIN), EXPANDS),
        "bytes.pt": (around(b"c__builtin__\nbytearray\nJ\xff\xff\xff\x7f\x85R"), EXPANDS),
        "many.pt": (checkpoint({f"m{n}.w": one for n in range(20_001)}), "limit is 20,000"),
        "unknown.pt": (checkpoint({f"m{n}.w": one for n in range(5000)}), "unknown layout"),
        "dots.pt": (checkpoint({"a." * 5000: one}), "nested more than 100"),
        "width.pt": (saved_model(d_model=10**6), "far more than its weights"),
        "overflow.pt": (saved_model(d_model=10**30), "far more than its weights"),
        "layers.pt": (saved_model(n_layers=10**9), "too many layers"),
        "span.pt": (saved_model("thp", max_span=10**9), "damaged"),
        "deep.index.json": ("[" * MIB, "not an index of shards"),
    }


def configs():
    return {
        "merges.yml": (MERGES, "aliases expand"),
        "sections.yml": (doubling(lambda n: f"{{args: *a{n}, config: *a{n}}}"), "aliases expand"),
        "itself.yml": ("&a {config: *a}", "aliases expand"),
        "sections.json": ('{"config":' * 100_000, "recursion"),
        "large.json": (" " * 17 * MIB, "over 16 MiB"),
        "layers.json": ('{"n_layer": 1000000000, "d_model": 1e12}', "but the weights have"),
    }
