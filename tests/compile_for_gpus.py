"""Compile the Triton kernels for GPUs that need not be present, and print what each takes, as JSON lines."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pkgutil import resolve_name

os.environ["TRITON_INTERPRET"] = "0"

import triton  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402

from add_nbs.training.gpu.launcher import GPU_KERNELS, OPTIONS  # noqa: E402
from add_nbs.training.gpu.packing import BATCH_TILE  # noqa: E402


def compiled(name, signature, constants, capability):
    source = triton.compiler.ASTSource(
        resolve_name(name), signature | dict.fromkeys(constants, "constexpr"), constants
    )
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=OPTIONS)


def resources(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        report = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, stack = (int(re.search(rf"{word}:(\d+)", report)[1]) for word in ("REG", "STACK"))
    holds = {"early_loads": "cp.async" in binary.asm["ptx"], "wgmma": "wgmma" in binary.asm["ptx"]}
    return dict(shared=binary.metadata.shared, registers=registers, stack=stack, **holds)


if __name__ == "__main__":
    kernel, capability = sys.argv[1], int(sys.argv[2])
    for name, first in {"_write_noise": "draw", "_write_rows": "first"}.items():
        signature = {"fit": "*i64", first: "i32", "out": "*fp32" if first == "draw" else "*i32"}
        compiled(f"add_nbs.training.gpu.streams:{name}", signature, {"N": 1024}, capability)
    binary = compiled(GPU_KERNELS[kernel], {"orders": "*i64"}, {"B": BATCH_TILE}, capability)
    print(json.dumps(resources(binary)))
