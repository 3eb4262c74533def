"""Helpers that build LLVM IR and compile it for the host CPU with llvmlite. No system compiler is required."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from llvmlite import binding, ir

Value = Any
DOUBLE, INDEX, INT32, POINTER = ir.DoubleType(), ir.IntType(64), ir.IntType(32), ir.PointerType()


@cache
def _get_cpu_features() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.get_host_cpu_features()


def get_vector_width() -> int:
    """Returns the float64 lanes per register: 8 for AVX-512, 4 for AVX, and 2 for SSE2 and NEON."""
    if _get_cpu_features().get("avx512f"):
        return 8
    return 4 if _get_cpu_features().get("avx") else 2


@cache
def find_vector_function(name: str, arity: int, width: int) -> str | None:
    """Returns the libmvec symbol of the function `name`, or None if glibc has none for the host CPU."""
    feature, isa_code = {2: ("sse2", "b"), 4: ("avx2", "d"), 8: ("avx512f", "e")}[width]
    symbol = f"_ZGV{isa_code}N{width}{'v' * arity}_{name}"
    try:
        binding.add_symbol(symbol, ctypes.cast(ctypes.CDLL("libmvec.so.1")[symbol], ctypes.c_void_p).value)
    except OSError, AttributeError:
        return None
    return symbol if _get_cpu_features().get(feature) else None


def define_function(module: Any, name: str, types: Sequence[Any]) -> tuple[Any, Sequence[Value]]:
    """Adds a void function to `module`, and returns its builder and arguments. Pointer arguments must not alias."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), types), name)
    for argument in function.args:
        if argument.type == POINTER:
            argument.add_attribute("noalias")
    return ir.IRBuilder(function.append_basic_block()), function.args


def emit_call(builder: Any, name: str, result_type: Any, arguments: Sequence[Value], **options: Any) -> Value:
    """Calls the external function `name`, and declares it on first use."""
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, function_type, name)
    return builder.call(function, arguments, **options)


@contextmanager
def emit_loop(
    builder: Any, start: Value, stop: Value, carried: Sequence[Value] = ()
) -> Iterator[tuple[Value, list[Value]]]:
    """Yields the loop index and a list of the loop-carried values.

    The body stores their next values in the list. After the loop, the list contains the final values.
    """
    preheader = builder.block
    head, body, exit_block = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    index, *current = phis = [builder.phi(value.type) for value in (start, *carried)]
    builder.cbranch(builder.icmp_signed("<", index, stop), body, exit_block)
    builder.position_at_end(body)
    values = list(current)
    yield index, values
    for phi, initial, updated in zip(phis, (start, *carried), (builder.add(index, INDEX(1)), *values), strict=True):
        phi.add_incoming(initial, preheader)
        phi.add_incoming(updated, builder.block)
    builder.branch(head)
    builder.position_at_end(exit_block)
    values[:] = current


def emit_blocked_loop(builder: Any, total: int, size: int) -> Iterator[tuple[Value, int]]:
    """Yields the start and size of the blocks of `range(total)`: full blocks in a loop, then the remainder."""
    block_count, remainder = divmod(total, size)
    with emit_loop(builder, INDEX(0), INDEX(block_count)) as (block, _):
        yield builder.mul(block, INDEX(size)), size
    if remainder:
        yield INDEX(total - remainder), remainder


def emit_multiply_add(builder: Any, a: Value, b: Value, total: Value) -> Value:
    return builder.fadd(total, builder.fmul(a, b, flags=["contract"]), flags=["contract"])


def emit_lookup(builder: Any, name: str, entry_type: Any, entries: list[Any], index: Value) -> Value:
    """Loads `entries[index]` from the constant table `name`, and defines it on first use."""
    if name not in builder.module.globals:
        table = ir.GlobalVariable(builder.module, ir.ArrayType(entry_type, len(entries)), name)
        table.initializer, table.global_constant, table.linkage = table.value_type(entries), True, "internal"
    return builder.load(builder.gep(builder.module.globals[name], [INDEX(0), index]))


class JitLibrary:
    """A compiled module. Its functions release the GIL, and each keeps this object alive."""

    def __init__(self, module: Any) -> None:
        features = _get_cpu_features().flatten()
        target = binding.Target.from_triple(binding.get_process_triple())
        machine = target.create_target_machine(cpu=binding.get_host_cpu_name(), features=features, opt=2, jit=True)
        parsed = binding.parse_assembly(str(module))
        parsed.verify()
        self._module, self._jit = module, binding.create_mcjit_compiler(parsed, machine)
        self._jit.finalize_object()

    def __getitem__(self, name: str) -> Callable[..., None]:
        arguments = self._module.globals[name].args
        types = [ctypes.c_void_p if argument.type == POINTER else ctypes.c_int64 for argument in arguments]
        function = ctypes.CFUNCTYPE(None, *types)(self._jit.get_function_address(name))
        # If two threads miss a cache at once, it keeps only one of their libraries, but both use their own.
        vars(function)["library"] = self
        return function
