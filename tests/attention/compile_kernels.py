"""Compile the Triton kernels for a GPU architecture without a GPU, and print their resource usage as JSON.

Usage: `python compile_kernels.py CAPABILITY CASE...`, without `TRITON_INTERPRET`. The kernels are compiled for the
arguments that the real launch code passes.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from wiener_bert.attention.fused import launch
from wiener_bert.attention.fused.operators import KernelInputs

POINTER_TYPES = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int64: "*i64",
    torch.bool: "*i1",
}


class CompilingLauncher:
    """A mock kernel whose launch only compiles it, with Triton's specialization for the arguments."""

    def __init__(self, kernel, capability, reports):
        self.kernel, self.target, self.reports = kernel, GPUTarget("cuda", capability, 32), reports

    def __getitem__(self, grid):
        return self.compile_kernel

    def compile_kernel(self, *arguments, **options):
        signature, constants, attributes = {}, {}, {}
        for index, (parameter, value) in enumerate(zip(self.kernel.params, arguments, strict=True)):
            is_tensor = isinstance(value, torch.Tensor)
            if parameter.is_constexpr or value is None:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
                continue
            signature[parameter.name] = (
                POINTER_TYPES[value.dtype] if is_tensor else {int: "i32", float: "fp32"}[type(value)]
            )
            is_specialized = not (parameter.do_not_specialize or parameter.do_not_specialize_on_alignment)
            if is_specialized and (is_tensor or (type(value) is int and value % 16 == 0)):
                attributes[(index,)] = [["tt.divisibility", 16]]
        compiled = triton.compile(ASTSource(self.kernel, signature, constants, attributes), self.target, options)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
            binary.write(compiled.asm["cubin"])
            binary.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
        registers, spilled_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        name = f"{self.kernel.__name__}[{int(arguments[-1])}]"
        self.reports[name] = {
            "registers": registers,
            "spilled_bytes": spilled_bytes,
            "shared": compiled.metadata.shared,
        }


def make_inputs(case):
    """Return the kernel inputs for `case`, which is "dtype,head size,filter length" followed by optional flags.

    The flags are "packed", "key mask", "pair mask", "dropout", "causal", "window", "grouped", "single query" and
    "coefficients".
    """
    dtype, head_size, filter_length, *flags = case.split(",")
    query_length, key_head_count = 1 if "single query" in flags else 100, 4 if "grouped" in flags else 12
    query = torch.empty(1, query_length, 12, int(head_size), dtype=getattr(torch, dtype)).transpose(1, 2)
    key = query.new_empty(1, 100, key_head_count, int(head_size)).transpose(1, 2)
    has_mask = "key mask" in flags or "pair mask" in flags
    mask = torch.ones(1, 1, query_length if "pair mask" in flags else 1, 100).bool() if has_mask else None
    cu_seq_lens = torch.tensor([0, 100]) if "packed" in flags else None
    seed = torch.tensor([0]) if "dropout" in flags else None
    has_coefficients, phases = "coefficients" in flags, torch.empty(1, 100, 3, int(head_size) // 2)
    gains = *torch.ones(3, 12), *((torch.zeros(3, 12), phases, phases) if has_coefficients else [None] * 3)
    options = (
        int(filter_length),
        1.0,
        not has_coefficients,
        has_coefficients,
        1.0,
        0.1,
        "causal" in flags,
        8 * ("window" in flags),
    )
    return KernelInputs(query, key, key, *gains, mask, cu_seq_lens, cu_seq_lens, seed, query_length, 100, *options)


def main():
    kernels = {name: getattr(launch, name) for name in dir(launch) if name.endswith("_kernel")}
    reports, launch._is_hopper = {}, lambda _: sys.argv[1] == "90"
    for case in sys.argv[2:]:
        reports[case] = {}
        for name, kernel in kernels.items():
            setattr(launch, name, CompilingLauncher(kernel, int(sys.argv[1]), reports[case]))
        output, logsumexp = launch.run_forward(inputs := make_inputs(case))
        launch.run_backward(inputs, output, logsumexp, output)
    print(json.dumps(reports))


if __name__ == "__main__":
    main()
