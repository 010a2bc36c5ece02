"""General runtimes, each stepping a plain PyTorch export of a model on one thread.

Each peer returns `step(event)`, which carries the state, and gets its fastest interface: buffers
bound once, with the state alternating between two sets of them.
"""

import itertools
import logging
import os
import sys
import warnings
from functools import cached_property

import numpy as np
import torch
import torch._inductor

from edgessm import nn

logging.disable(logging.WARNING)
warnings.simplefilter("ignore")

# ATEN_CPU_CAPABILITY=avx2 holds torch to AVX2, and the others follow. ONNX Runtime cannot be held.
ONLY_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
if ONLY_AVX2:
    os.environ |= {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


class InitialValues(nn.State):
    def read(self, slot, initial):
        self.values[slot, self.uses[slot]] = initial.clone(memory_format=torch.contiguous_format)
        return initial

    def write(self, slot, value):
        self.uses[slot] += 1


class ExplicitStep(torch.nn.Module):
    """(*event, *state) to (*outputs, *state)."""

    def __init__(self, model, event):
        super().__init__()
        self.model, self.input_names = model, list(event)
        with torch.no_grad(), nn.carry(InitialValues()) as state:
            self.output_names = list(model(**event))
        self.keys = list(state.values)
        self.example = (*event.values(), *state.values.values())

    def forward(self, *tensors):
        state = nn.State()
        state.values = dict(zip(self.keys, tensors[len(self.input_names) :], strict=True))
        with nn.carry(state):
            outputs = self.model(**dict(zip(self.input_names, tensors, strict=False)))
        return (*outputs.values(), *(state.values[key].contiguous() for key in self.keys))


class Peers:
    """An event is a tuple of Python numbers: the type, and the gap."""

    NAMES = ("pytorch", "aotinductor", "iree", "openvino", "onnxruntime", "onnxruntime-int8")

    def __init__(self, model, folder):
        event = {"type": torch.zeros(1, 1, dtype=torch.int64), "gap": torch.ones(1, 1)}
        self.module, self.folder = ExplicitStep(model, event).eval(), folder
        self.inputs, self.outputs = len(event), len(self.module.output_names)

    def build(self, name):
        """The step function. It returns the first output."""
        return getattr(self, name.replace("-", "_"))()

    @cached_property
    def exported(self):
        with torch.no_grad():
            return torch.export.export(self.module, self.module.example, strict=False)

    @cached_property
    def onnx_file(self):
        import onnxscript.optimizer

        if (self.folder / "plain.onnx").exists():
            return self.folder / "plain.onnx"

        program = torch.onnx.export(self.exported, verbose=False)
        # Fold what depends on the weights alone, however large it is.
        onnxscript.optimizer.optimize(
            program.model, input_size_limit=2**30, output_size_limit=2**30
        )
        program.save(self.folder / "plain.onnx")
        return self.folder / "plain.onnx"

    def pytorch(self):
        return self._torch_step(lambda tensors: self.module(*tensors))

    def aotinductor(self):
        package = self.folder / "step.pt2"
        if not package.exists():
            # At batch 1, oneDNN's calls cost more than the products, and inlined ones cost least.
            inlined = {"post_grad_fusion_options": {"decompose_mm_pass": {}}}
            cpu = {"cpp.threads": 1, "cpp.march": "x86-64-v3" if ONLY_AVX2 else None}
            with torch.backends.mkldnn.flags(enabled=False):
                torch._inductor.aoti_compile_and_package(
                    self.exported,
                    package_path=str(package),
                    inductor_configs={"freezing": True, **cpu, **inlined},
                )
        loader = torch._inductor.aoti_load_package(str(package), run_single_threaded=True).loader
        return self._torch_step(loader.run)

    def iree(self):
        from iree import runtime

        if not (compiled := self.folder / "step.vmfb").exists():
            _compile_with_iree(self.onnx_file, compiled)
        config = runtime.Config("local-sync")
        module = runtime.VmModule.copy_buffer(config.vm_instance, compiled.read_bytes())
        context = runtime.VmContext(config.vm_instance, [*config.default_vm_modules, module])
        function = module.lookup_function("main_graph")
        arrays = [runtime.asdevicearray(config.device, x.numpy()) for x in self.module.example]
        kind, gap = (x._map_to_host()[1] for x in arrays[: self.inputs])  # not copies
        event, state = ([x._buffer_view.ref for x in xs] for xs in (arrays[:2], arrays[2:]))
        results = self.outputs + len(state)

        def step(values, keep_alive=arrays):  # its plain call converts each argument and result
            kind[0, 0], gap[0, 0] = values
            given, returned = runtime.VmVariantList(len(arrays)), runtime.VmVariantList(results)
            for reference in (*event, *state):
                given.push_ref(reference)
            context.invoke(function, given, returned)
            state[:] = map(returned.get_as_ref, range(self.outputs, results))
            first = returned.get_as_object(0, runtime.HalBufferView)
            return first.map().asarray(first.shape, np.dtype(np.float32))

        return step

    def _torch_step(self, run):
        tensors = [x.clone() for x in self.module.example]
        kind, gap = (x.numpy() for x in tensors[: self.inputs])

        def step(event):
            kind[0, 0], gap[0, 0] = event
            results = run(tensors)
            tensors[self.inputs :] = results[self.outputs :]
            return results[0]

        return step

    def _buffers(self):
        """The inputs and outputs of the even steps and of the odd ones."""
        arrays = [x.numpy().copy() for x in self.module.example]
        event, state = arrays[: self.inputs], arrays[self.inputs :]
        results = [x.numpy().copy() for x in self.module(*self.module.example)]
        outputs, spare = results[: self.outputs], results[self.outputs :]
        return [(event + state, outputs + spare), (event + spare, outputs + state)]

    def _bound_step(self, run, handles, buffers):
        (kind, gap, *_), (first, *_) = buffers[0]
        turns = itertools.cycle(handles)

        def step(event, keep_alive=buffers):
            kind[0, 0], gap[0, 0] = event
            run(next(turns))
            return first

        return step

    def onnxruntime(self, path=None):
        buffers = self._buffers()
        return self._bound_step(*bound_onnxruntime(path or self.onnx_file, buffers), buffers)

    def onnxruntime_int8(self):
        import onnx
        from onnxruntime.quantization import QuantType, quantize_dynamic

        model, path = onnx.load(self.onnx_file), self.folder / "dynamic.onnx"
        del model.graph.value_info[:]  # the quantizer transposes weights and trips on their shapes
        quantize_dynamic(
            model, path, op_types_to_quantize=["MatMul", "Gemm"], weight_type=QuantType.QInt8
        )
        return self.onnxruntime(path)

    def openvino(self):
        sys.modules["openvino_telemetry"] = None  # so that the import reports to nobody
        from openvino import Core, Tensor

        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": 1,
            "INFERENCE_PRECISION_HINT": "f32",
        }
        compiled = Core().compile_model(self.onnx_file, "CPU", settings)
        buffers, requests = self._buffers(), [compiled.create_infer_request() for _ in range(2)]
        for request, (inputs, outputs) in zip(requests, buffers, strict=True):
            for place, arrays in (
                (request.set_input_tensor, inputs),
                (request.set_output_tensor, outputs),
            ):
                for at, x in enumerate(arrays):
                    place(at, Tensor(x, shared_memory=True))
        infer = type(requests[0]).__mro__[1].infer  # without the wrapper that builds a dict
        return self._bound_step(lambda request: infer(request, {}, True, False), requests, buffers)


def bound_onnxruntime(path, buffers):
    """A function that runs a binding, and a binding for each (inputs, outputs) of `buffers`."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    options.enable_mem_reuse = False  # as in our own back end, since it is faster
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    bindings = [session.io_binding() for _ in buffers]
    for binding, (inputs, outputs) in zip(bindings, buffers, strict=True):
        for bind, tensors, arrays in (
            (binding.bind_input, session.get_inputs(), inputs),
            (binding.bind_output, session.get_outputs(), outputs),
        ):
            for tensor, x in zip(tensors, arrays, strict=True):
                bind(tensor.name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    return session.run_with_iobinding, bindings


def _compile_with_iree(onnx_file, compiled):
    from iree.compiler import compile_file
    from iree.compiler.tools.import_onnx import __main__ as importer

    imported = str(compiled.with_suffix(".mlir"))
    importer.main(importer.parse_arguments([str(onnx_file), "-o", imported]))
    cpu = "x86-64-v3" if ONLY_AVX2 else "host"
    options = ["--iree-opt-level=O3", f"--iree-llvmcpu-target-cpu={cpu}"]
    compile_file(
        imported, output_file=str(compiled), target_backends=["llvm-cpu"], extra_args=options
    )


def first_outputs(step, events):
    return np.array([np.asarray(step(event)).ravel().copy() for event in events])
