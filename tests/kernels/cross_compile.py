"""`python -m tests.kernels.cross_compile TRIPLE CPU` prints its instruction set and some assembly."""

import sys

from llvmlite import binding, ir

from arrayops._formats import find_format
from arrayops_kernels.cpu import (
    activations,
    arithmetic,
    chunks,
    compiler,
    isa,
    matmul_frame,
    pool,
    tiles,
)


def kernels():
    plain, table, wide = (find_format(name).scheme for name in ("q4_0", "iq4_nl", "q8_0"))
    yield tiles.from_codes, (plain, chunks.exact(plain), 4, 1)
    for scheme in (plain, table, wide):
        yield tiles.from_codes, (scheme, arithmetic.rounded(scheme), 4, 1)
    yield activations.prepare, ("float16", True, arithmetic.rounded(plain))
    yield matmul_frame.finish, ("float16", "bfloat16", None)
    yield pool._serve, ()


def main(triple, cpu):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    isa.machine = lambda: (triple, cpu, "")
    print(isa.target().name)
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=2)
    for function, constants in kernels():
        module = ir.Module()
        module.triple = triple
        compiler.emit(module, function, constants)
        parsed = binding.parse_assembly(str(module))
        parsed.verify()
        passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=2))
        passes.getModulePassManager().run(parsed, passes)
        print(machine.emit_assembly(parsed))


if __name__ == "__main__":
    main(*sys.argv[1:])
