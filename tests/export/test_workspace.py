"""No model overflows a small stack, with the caller's workspace or without."""

import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import edgessm
from edgessm.bundle.policy import Policy
from edgessm.export.c import write_c_project
from edgessm.export.layout import describe, with_policy
from edgessm.graph import GraphSlot
from edgessm.graph import node as ops
from edgessm.targets.compiler import C_FLAGS, find_compiler
from tests.engines import graph_of, interpret
from tests.graph.streaming import in_format

EVENTS = 9
WINDOW = GraphSlot("past", "window", np.zeros((8000, 32), np.float32))
PROGRAM = """
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include "model.h"

static model_model model;
static model_state state;
static model_event events[9];
static model_outputs outputs[9];
static _Alignas(64) char weights[MODEL_WEIGHTS_BYTES];

static void *run(void *unused) {
  model_reset(&model, &state);
  if (model_run(&model, &state, events, outputs, 9) != 9) exit(3);
  fwrite(outputs, sizeof outputs, 1, stdout);
  return unused;
}

int main(void) {
  if (model_init(&model, weights, fread(weights, 1, sizeof weights, fopen("weights.bin", "rb"))))
    return 1;
  if (!fread(events, sizeof events, 1, stdin)) return 1;
  char *own = malloc(MODEL_WORKSPACE_BYTES + 1);
  if (model_use_workspace(&model, own, MODEL_WORKSPACE_BYTES - 1) != MODEL_NO_WORKSPACE) return 2;
  for (int owned = 0; owned < 2; owned++) {
    pthread_t thread;
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, STACK_KIB * 1024);
    if (owned && model_use_workspace(&model, own + 1, MODEL_WORKSPACE_BYTES)) return 4;
    if (pthread_create(&thread, &small, run, NULL) || pthread_join(thread, NULL)) return 5;
  }
}
"""


def wide_inside(rows):
    """Its temporaries are a fold with many rows, a two-pass column and a product's input."""

    def step(x):
        wide = ops.apply("tanh", x * np.linspace(-1, 2, rows)[:, None])
        centred = wide - ops.reduce("amax", wide, -2)
        mixed = ops.linear(centred, np.eye(32, dtype=np.float32))
        return {"y": ops.reduce("amax", abs(ops.reduce("sum", mixed, -1)), -2)}

    return graph_of(step, 32)


def with_long_window(x):
    """A policy's copies of this state take megabytes."""
    joined, kept = WINDOW.shifted(x, -2)
    return {"y": ops.reduce("sum", ops.take(joined, -2, 0, 1) + x, -1), WINDOW.name: kept}


@pytest.mark.parametrize(("case", "stack_kib"), [("thread", 512), ("heap", 128), ("policy", 128)])
def test_large_temporaries_stay_off_the_stack(case, stack_kib, tmp_path):
    """Thread-local memory comes out of the stack in a static link, so that case gets more."""
    if case == "policy":
        graph = in_format(graph_of(with_long_window, 32, [WINDOW]))
        manifest = with_policy(describe(graph, "model"), Policy(kind="periodic", period_events=4))
    else:
        graph = wide_inside(100 if case == "thread" else 40_000)
        manifest = describe(graph, "model")
    write_c_project(graph, manifest, tmp_path)
    (tmp_path / "main.c").write_text(PROGRAM)
    sources = ["main.c", *tmp_path.glob("src/*.c")]
    options = [*C_FLAGS, f"-DSTACK_KIB={stack_kib}", "-pthread", "-lm", "-o", "main"]
    subprocess.run([*find_compiler(), *sources, *options], cwd=tmp_path, check=True)
    x = np.random.default_rng(0).standard_normal((EVENTS, 32), np.float32)
    printed = subprocess.check_output(["./main"], cwd=tmp_path, input=x.tobytes())
    default, owned = np.frombuffer(printed, np.float32).reshape(2, EVENTS, -1)
    np.testing.assert_array_equal(owned, default)
    np.testing.assert_allclose(default[:, 0], interpret(graph, x=x)["y"], rtol=1e-5, atol=1e-5)


class ConvolutionInFrame(nn.Module):
    """Takes frames of 640 samples. Tap by tap, its temporaries would take megabytes."""

    def __init__(self):
        super().__init__()
        self.filters = nn.Conv1d(1, 258, 256, stride=128, bias=False)

    def forward(self, x):
        batch, length, samples = x.shape
        return self.filters(x.reshape(batch * length, 1, samples)).reshape(batch, length, -1)


def test_a_long_filter_bank_exports_and_needs_no_workspace(tmp_path):
    module, x = ConvolutionInFrame(), torch.randn(1, 9, 640)
    bundle = edgessm.convert(module, tmp_path / "bank", settings={"features": 640}, check_events=0)
    assert "#define BANK_WORKSPACE_BYTES 0\n" in (bundle.path / "c/bank.h").read_text()
    actual = edgessm.load(bundle).session().run(x=x[0].numpy())["y"]
    np.testing.assert_allclose(actual, module(x)[0].detach(), atol=1e-5)
